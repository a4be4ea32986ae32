/* Between JSON and the cells of a non-tensor entry. */
#ifndef TDI_NON_TENSOR_H
#define TDI_NON_TENSOR_H

#include "dict/leaf.h"
#include "io/json.h"

/* Values in row-major order, each as JSON and a NUL. */
typedef struct tdi_values {
    tdi_buffer text;
    size_t longest;
} tdi_values;

static inline void tdi_values_free(tdi_values *values)
{
    tdi_buffer_free(&values->text);
}

#define TDI_VALUES(name) TDI_CLEANUP(tdi_values_free) tdi_values name = {0}

tdict_status tdi_values_add(tdi_values *values, tdi_json *value);
tdict_status tdi_text_from_values(const tdi_values *values, tdict_shape shape, tdi_storage **out);

/* One value for all of `shape`, or with `per_element`, lists nested in that shape. */
tdict_status tdi_text_from_json(tdi_json *json, tdict_shape shape, bool per_element,
                                tdi_storage **out);

/* Append the entry at `key` as JSON: nested lists if `*per_element` comes back true. */
tdict_status tdi_print_non_tensor(const tdict *td, tdict_key key, tdi_buffer *out,
                                  bool *per_element);

#endif
