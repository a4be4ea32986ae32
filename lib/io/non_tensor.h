/* Between JSON and the values of a non-tensor entry. */
#ifndef TDI_IO_NON_TENSOR_H
#define TDI_IO_NON_TENSOR_H

#include "dict/non_tensor/text.h"
#include "io/codec/json.h"

/* tdi_text_put() of a parsed value. `scratch` is left holding its JSON. */
tdict_status tdi_text_put_json(tdi_text *text, int64_t element, tdi_json *value,
                               tdi_buffer *scratch);

/* One value for all of `shape`, or with `per_element`, lists nested in that shape. */
tdict_status tdi_text_from_json(tdi_json *json, tdict_shape shape, bool per_element,
                                tdi_storage **out);

/* Append the entry at `key` as JSON: nested lists if `*per_element` comes back true. */
tdict_status tdi_print_non_tensor(const tdict *td, tdict_key key, tdi_buffer *out,
                                  bool *per_element);

#endif
