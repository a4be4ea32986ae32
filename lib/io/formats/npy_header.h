/* The header of a .npy file: a magic string, a version, a length, and a Python dict literal. */
#ifndef TDI_IO_FORMATS_NPY_HEADER_H
#define TDI_IO_FORMATS_NPY_HEADER_H

#include "io/entry_list.h"
#include "io/stored.h"

typedef enum tdi_npy_kind {
    TDI_NPY_UNSUPPORTED,
    TDI_NPY_NUMBER,
    TDI_NPY_DATETIME,
    TDI_NPY_TIMEDELTA,
    TDI_NPY_UNICODE,
    TDI_NPY_BYTES,
    TDI_NPY_RECORD
} tdi_npy_kind;

/* The array, or a field of a record. In a list of them, a record is followed by its fields. */
typedef struct tdi_npy_field {
    tdi_npy_kind kind;
    tdict_dtype dtype; /* of numbers and times */
    bool big_endian;
    tdi_name name;
    tdi_name code, unit; /* such as "<M8[ns]", and its "[ns]" */
    int64_t offset;      /* in the record around it */
    int64_t item_bytes;
    tdi_dims shape;
    size_t extent; /* how many of the list it is, its own fields included */
} tdi_npy_field;

typedef struct tdi_npy_header {
    bool is_pickle, fortran_order;
    const tdi_npy_field *array;
    tdi_name comment;                 /* after the literal, where a lone file has its manifest */
    tdi_buffer text, strings, fields; /* that those point into */
} tdi_npy_header;

#define TDI_NPY_HEADER(name) TDI_CLEANUP(tdi_npy_header_free) tdi_npy_header name = {0}

/* Read the header at the start of `stored`, whose `skip` and `tail` this sets. */
tdict_status tdi_npy_header_read(tdi_stored *stored, tdi_npy_header *out);
void tdi_npy_header_free(tdi_npy_header *header);

/* `comment` may be NULL or empty. */
tdict_status tdi_npy_header_print(const tdi_item *leaf, const tdi_buffer *comment, tdi_buffer *out);

#endif
