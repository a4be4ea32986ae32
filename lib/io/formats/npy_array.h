/* What a NumPy array becomes in a dict: a leaf, a non-tensor entry, or a nested dict of its fields.
 */
#ifndef TDI_IO_FORMATS_NPY_ARRAY_H
#define TDI_IO_FORMATS_NPY_ARRAY_H

#include "io/formats/npy_header.h"

/* tdi_is_wanted(), of any of the entries that an array of this key may make. */
bool tdi_npy_array_is_wanted(const tdict *wanted, tdi_name key, const tdict **inside);

/* Add the array that `header` was read from to `td`, with those of its fields that are `wanted`. */
tdict_status tdi_npy_array_add(tdi_reader *reader, const tdi_stored *stored,
                               const tdi_npy_header *header, tdict *td, tdi_name key,
                               const tdict *wanted);

#endif
