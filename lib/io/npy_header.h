/* The header of a .npy file: a magic string, a version, a length, and a Python dict literal. */
#ifndef TDI_NPY_HEADER_H
#define TDI_NPY_HEADER_H

#include "io/inventory.h"
#include "io/stored.h"

typedef struct tdi_npy_header {
    bool is_pickle;
    tdi_leaf leaf;      /* with no storage yet */
    tdi_buffer comment; /* after the literal, where a lone file has its manifest */
} tdi_npy_header;

/* Read the header at the start of `stored`, whose `skip` and `big_endian` this sets. */
tdict_status tdi_npy_header_read(tdi_stored *stored, tdi_npy_header *out);

/* `comment` may be NULL or empty. */
tdict_status tdi_npy_header_print(const tdi_item *leaf, const tdi_buffer *comment, tdi_buffer *out);

static inline void tdi_npy_header_free(tdi_npy_header *header)
{
    tdi_buffer_free(&header->comment);
}

#endif
