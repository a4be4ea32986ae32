/* Checking that a cast loses no value. */
#ifndef TDI_DICT_WRITE_LOSSLESS_H
#define TDI_DICT_WRITE_LOSSLESS_H

#include "dict/core/leaf.h"

/* TDICT_E_DTYPE if a cast to `dtype` would lose a value of `leaf`, which has elements. The one
 * change allowed is that a float is rounded to a narrower float, and stays finite. */
tdict_status tdi_check_lossless(tdict_dtype dtype, const tdi_leaf *leaf);

#endif
