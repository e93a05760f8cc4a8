// One call of matmul.c's `multiply`, for a processor that only an emulator has. Standard input has
// the plan, words, steps, zero points, inputs, bias and result, each after its length.
#include <stdio.h>

#include "matmul.c"

int main(void) {
    void *parts[7];
    int64_t length = 0;
    for (int i = 0; i < 7; i++) {
        if (fread(&length, sizeof length, 1, stdin) != 1) return 1;
        if (fread(parts[i] = malloc(length), length, 1, stdin) != 1) return 1;
    }
    if (((const Plan *)parts[0])->rounded && !can_round) return 2;
    if (!multiply(parts[0], parts[1], parts[2], parts[3], parts[6], 1, parts[4], parts[5])) return 3;
    return fwrite(parts[6], length, 1, stdout) != 1;
}
