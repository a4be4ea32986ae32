/* A leaf's bytes as they lie in a file: mapped if they can be used as they are, and otherwise
 * turned into a copy on first use. */
#ifndef TDI_IO_STORED_H
#define TDI_IO_STORED_H

#include "io/reader.h"

typedef struct tdi_stored {
    tdi_storage *file;
    int64_t offset, size; /* in the file; already checked against its length */
    int method;           /* of compression, as in decompress.h; 0 for none */
    int64_t full_size;    /* once expanded */
    bool has_crc;
    uint32_t crc;       /* of all of that */
    int64_t skip, tail; /* bytes of that before the leaf, and after it */
    bool big_endian;
} tdi_stored;

static inline tdi_stored tdi_plainly_stored(tdi_storage *file, int64_t offset, int64_t size)
{
    return (tdi_stored){.file = file, .offset = offset, .size = size, .full_size = size};
}

/* Point `leaf` at its bytes, which must be all that `stored` has between `skip` and `tail`. Its
 * storage is also returned in `held`, for the caller to drop. */
tdict_status tdi_stored_leaf(tdi_reader *reader, const tdi_stored *stored, tdi_leaf *leaf,
                             tdi_storage **held);

/* tdi_stored_leaf() and tdi_add_leaf(). */
tdict_status tdi_add_stored(tdi_reader *reader, tdict *td, tdi_name key, const tdi_stored *stored,
                            tdi_leaf *leaf);

/* For a `leaf` that strides over such bytes, as a field does over records. If it cannot be used as
 * it lies, point it at a row-major copy instead, which is also returned in `held`. */
tdict_status tdi_stored_field(tdi_reader *reader, bool big_endian, tdi_leaf *leaf,
                              tdi_storage **held);

/* Make the data of such a leaf now. Unlike tdi_storage_load(), this does not add the file's name to
 * an error. */
tdict_status tdi_stored_load(tdi_storage *storage);

/* With TDICT_VERIFY, check the checksum of data that is only mapped. */
tdict_status tdi_stored_verify(const tdi_reader *reader, const tdi_stored *stored);

/* Append the first `size` bytes. The checksum is checked if that is all of them. */
tdict_status tdi_stored_read(const tdi_stored *stored, int64_t size, tdi_buffer *out);

/* A tdi_storage_fn that expands compressed data now, so that damage shows when a file is opened. */
tdict_status tdi_expand_if_compressed(void *unused, tdi_storage *storage);

/* Whether the next `bytes` of unmappable data are too many for RAM, and memory for such data. */
bool tdi_spills(tdi_reader *reader, int64_t bytes);
tdict_status tdi_expansion_new(int64_t bytes, bool spills, tdi_storage **out);

#endif
