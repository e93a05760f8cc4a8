// What the kernels share. No toolkit header is included, since users have none.
//
// All compute the transposed product: weights are the tensor cores' first operand, which comes
// from registers, and the rows of `x` are the second, whose height can be as small as eight.
//
// `_common_macros` in tilings.py has what the compiler's caller defines.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

constexpr int PANEL = 64, STRIP = 16, CHUNK = 128;
// A fragment is a warp's sums for 16 outputs by 8 rows.
constexpr int FRAGMENTS = (ROWS + 7) / 8;
constexpr u32 ALL_LANES = 0xffffffff;

enum FloatType { FLOAT16, BFLOAT16, FLOAT32, E4M3 };
enum Routing { DENSE, BY_BOUNDS, BY_CHOICES, SUMMED };
enum Activation { UNGATED, SILU, GELU };

struct alignas(64) Arguments {
    u8 tensor_map[128];
    const u16 *x;
    const float *row_steps;
    const u8 *records;
    const float *divisors;
    const void *bias, *routes, *shares;
    u16 *result;
    struct float4 *partial_sums;
    int float_type;  // of the bias or the shares
    int rows, in_features, out_features, experts, row_tiles, stages, inbox, split, repeats, routes_are_settled;
};

INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

// Sixteen bytes of padding put eight rows in different banks.
constexpr int INPUT_SIZE = BYTE_INPUTS ? 1 : 2, ROW_BYTES = INPUT_SIZE * CHUNK + 16;

// For pairs of 16-bit floats.
constexpr int FRACTION_BITS = BFLOAT ? 7 : 10, EXPONENT_BIAS = BFLOAT ? 127 : 15;
constexpr u32 TWICE = 0x10001, SIGNS = 0x8000 * TWICE;

INLINE u32 power_of_two(int exponent) { return ((EXPONENT_BIAS + exponent) << FRACTION_BITS) * TWICE; }
