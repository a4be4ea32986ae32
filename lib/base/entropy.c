#include "base/entropy.h"

#include <string.h>
#include <sys/auxv.h>

uint64_t tdi_exec_entropy(void)
{
    const void *random = (const void *)getauxval(AT_RANDOM); // NOLINT(*-no-int-to-ptr)
    uint32_t words[4] = {0};
    if (random)
        memcpy(words, random, sizeof words);
    return (uint64_t)(words[0] ^ words[2]) << 32 | (words[1] ^ words[3]);
}
