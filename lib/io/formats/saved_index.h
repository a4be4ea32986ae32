/* The index of a saved sub-dict, as tensordict spells it in JSON. */
#ifndef TDI_IO_FORMATS_SAVED_INDEX_H
#define TDI_IO_FORMATS_SAVED_INDEX_H

#include "io/reader.h"

/* A view of `source` if the index gives one, and otherwise a sub-dict. */
tdict_status tdi_apply_saved_index(tdi_reader *reader, const tdi_json *index, tdict *source,
                                   tdict **out);

#endif
