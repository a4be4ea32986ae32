/* Feeding arbitrary bytes to the parsers. A target lays its input out as a file or a directory,
 * tries the library on that, and aborts if a promise is broken. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "base/buffer.h"

#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition, ...)                                                                     \
    ((condition) ? (void)0 : (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), abort()))

/* inputs.c. These may change `input`. They set checksums right, and fill in a header's length if it
 * is 0, or few mutations would get past those. */
typedef void lay_out_fn(tdi_buffer *input, const char *path);
lay_out_fn as_it_is, as_native, as_snapshot, as_compressed_native, as_safetensors, as_npy,
    as_consolidated;

/* These take a bundle of files, each of which is a newline, "==> ", its path, a newline and its
 * bytes. The text before the first is a comment. */
lay_out_fn as_directory, as_archive;

void remove_all(const char *path);

/* trials.c. These return whether the library accepts what is at `path`. `choice` picks the options
 * for further calls, which may write to `spare_path`. */
typedef struct trial {
    const char *path, *spare_path;
    uint32_t choice;
} trial;

typedef bool try_fn(trial *self);
try_fn try_dict, try_replay, try_json;

/* targets.c */
typedef struct target {
    const char *name;
    lay_out_fn *lay_out;
    try_fn *accepts;
} target;

extern const target targets[];
extern const int target_count;

/* `scratch` is an empty directory, and is left so. */
bool run_target(const target *self, const void *data, size_t size, uint32_t choice,
                const char *scratch);

#endif
