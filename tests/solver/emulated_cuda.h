// Enough of CUDA to run the solver's kernels on a CPU: a thread for each of a block's.
#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(threads)
#define __float_as_int std::bit_cast<int, float>
#define __int_as_float std::bit_cast<float, int>
#define __float2int_ru(value) int(ceilf(value))
#define __fdividef(a, b) ((a) / (b))
#define __syncthreads() everyone->arrive_and_wait()

using std::max, std::min;
thread_local struct { int x; } threadIdx, blockIdx;
std::barrier<>* everyone;

// After the kernel's source.
#define LAUNCHER(kernel, threads, shared_bytes)                        \
    Shared shared_memory[1];                                           \
    static_assert(sizeof(Shared) == shared_bytes);                     \
    extern "C" void launch(int blocks, const Arguments* given) {       \
        std::barrier<> barrier(threads);                               \
        everyone = &barrier;                                           \
        std::vector<std::jthread> running;                             \
        for (int thread = 0; thread < threads; ++thread)               \
            running.emplace_back([=] {                                 \
                for (int block = 0; block < blocks; ++block) {         \
                    if (!thread) memset(shared_memory, -1, shared_bytes); \
                    __syncthreads();                                   \
                    threadIdx.x = thread, blockIdx.x = block;          \
                    kernel(*given);                                    \
                    __syncthreads();                                   \
                }                                                      \
            });                                                        \
    }
