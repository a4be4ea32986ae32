/* A leaf's bytes as they lie in a file: mapped if they can be used as they are, and otherwise
 * turned into a copy on first use. */
#ifndef TDI_STORED_H
#define TDI_STORED_H

#include "io/reader.h"

typedef struct tdi_stored {
    tdi_storage *file;
    int64_t offset, size; /* in the file; already checked against its length */
    bool deflated;
    int64_t full_size; /* once expanded */
    bool has_crc;
    uint32_t crc; /* of all of that */
    int64_t skip; /* bytes of that before the leaf */
    bool big_endian;
} tdi_stored;

static inline tdi_stored tdi_plainly_stored(tdi_storage *file, int64_t offset, int64_t size)
{
    return (tdi_stored){.file = file, .offset = offset, .size = size, .full_size = size};
}

/* Point `leaf` at its bytes, which must be all that `stored` has after `skip`. Its storage is also
 * returned in `held`, for the caller to drop. */
tdict_status tdi_stored_leaf(tdi_reader *reader, const tdi_stored *stored, tdi_leaf *leaf,
                             tdi_storage **held);

/* tdi_stored_leaf() and tdi_add_leaf(). */
tdict_status tdi_add_stored(tdi_reader *reader, tdict *td, tdi_name key, const tdi_stored *stored,
                            tdi_leaf *leaf);

/* Append the first `size` bytes. The checksum is checked if that is all of them. */
tdict_status tdi_stored_read(const tdi_stored *stored, int64_t size, tdi_buffer *out);

/* A tdi_storage_fn that expands deflated data now, so that damage shows when a file is opened. */
tdict_status tdi_expand_if_deflated(void *unused, tdi_storage *storage);

/* Whether the next `bytes` of unmappable data are too many for RAM, and memory for such data. */
bool tdi_spills(tdi_reader *reader, int64_t bytes);
tdict_status tdi_expansion_new(int64_t bytes, bool spills, tdi_storage **out);

#endif
