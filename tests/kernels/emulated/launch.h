// Follows a kernel, and runs its blocks one after another.

template <class Given> Given arguments_of(void (*)(Given));
static decltype(arguments_of(KERNEL)) given;

// Returns whether all stayed within their shared memory.
extern "C" bool launch(const void *arguments, int blocks, int count, int shared_bytes) {
    std::memcpy(&given, arguments, sizeof given);
    threads.resize(count);
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        std::memset(shared, 255, sizeof shared);
        for (Thread &thread : threads) {
            getcontext(&thread.context);
            thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
            thread.context.uc_link = &scheduler, thread.has_ended = false, thread.stages.assign(1, {});
            makecontext(&thread.context, [] { KERNEL(given), self().has_ended = true; }, 0);
        }
        while (!std::all_of(threads.begin(), threads.end(), [](Thread &one) { return one.has_ended; }))
            for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++)
                if (!self().has_ended) swapcontext(&scheduler, &self().context);
        if (std::any_of(shared + shared_bytes, std::end(shared), [](u8 byte) { return byte != 255; })) return false;
    }
    return true;
}
