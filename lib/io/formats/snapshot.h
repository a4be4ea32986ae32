/* An LZ4 snapshot: a native file cut into chunks, each an LZ4 frame, between two frames that other
 * LZ4 readers skip. docs/reference/native-format.md is the specification. */
#ifndef TDI_IO_FORMATS_SNAPSHOT_H
#define TDI_IO_FORMATS_SNAPSHOT_H

#include "io/formats/formats.h"

enum {
    TDI_SNAPSHOT_VERSION = 1,
    TDI_SKIPPABLE_FRAME = 0x184D2A5D,
    TDI_CHUNK_BYTES = 1 << 20,
    /* Limits the key tree, whose handles take up to 50 times its size, and which may have been
     * compressed 255 times. */
    TDI_SNAPSHOT_TREE_BYTES = 16 << 20,
    /* Limits the number of dicts, since opening makes two handles for each. */
    TDI_SNAPSHOT_DICTS = 1 << 18
};

typedef struct tdi_snapshot_head {
    char magic[sizeof TDI_SNAPSHOT_MAGIC - 1];
    uint32_t version, reserved;
} tdi_snapshot_head;

typedef struct tdi_chunk_sizes {
    uint32_t stored, full;
} tdi_chunk_sizes;

/* The last frame is its magic number and length, the sizes of every chunk, and this. */
typedef struct tdi_snapshot_tail {
    uint32_t chunks;
    uint32_t checksum; /* of the sizes */
} tdi_snapshot_tail;

tdict_status tdi_snapshot_check_dicts(const tdict *td);

#define tdi_no_lz4() tdi_fail(TDICT_E_UNSUPPORTED, "snapshots need liblz4, which this build lacks")

#endif
