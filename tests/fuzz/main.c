/* libFuzzer's entry points. $TDICT_FUZZ_TARGET names the target. */
#include "base/crc32.h"
#include "fuzz.h"

#include <limits.h>
#include <string.h>
#include <tdict/runtime.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const target *chosen;
static char scratch[PATH_MAX / 2];

static void remove_scratch(void)
{
    remove_all(scratch);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc;
    (void)argv;
    const char *name = getenv("TDICT_FUZZ_TARGET"), *parent = getenv("TMPDIR");
    for (int i = 0; name && i < target_count; i++)
        if (strcmp(name, targets[i].name) == 0)
            chosen = &targets[i];
    EXPECT(chosen, "set TDICT_FUZZ_TARGET to the name of a directory in tests/fuzz/corpus");
    snprintf(scratch, sizeof scratch, "%s/tdict-fuzz-XXXXXX", parent ? parent : "/tmp");
    EXPECT(mkdtemp(scratch), "cannot create '%s'", scratch);
    atexit(remove_scratch);
    /* So that an input always has the same coverage. */
    EXPECT(!tdict_set_threads(1), "%s", tdict_last_error());
    return 0;
}

/* The choice is not a part of the input, so that any real file can be a seed. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run_target(chosen, data, size, tdi_crc32(0, data, size), scratch);
    return 0;
}
