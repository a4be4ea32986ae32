#include "io/non_tensor.h"

#include "base/utf8.h"
#include "dict/core/lookup.h"
#include "dict/edit/bind.h"
#include "dict/write/write.h"

#include <tdict/binding.h>
#include <tdict/non_tensor.h>

/* A small file must not be able to ask for a great deal of memory. */
enum { MAX_EMPTY_LISTS = 1 << 20 };

tdict_status tdi_text_put_json(tdi_text *text, int64_t element, tdi_json *value,
                               tdi_buffer *scratch)
{
    scratch->size = 0;
    tdi_json_print(value, scratch);
    TDI_TRY(tdi_buffer_status(scratch));
    return tdi_text_put(text, element, (tdi_name){scratch->data, scratch->size});
}

static tdict_status check_nesting(tdi_json *json, tdict_shape shape)
{
    if (shape.rank && tdi_json_length(json) != shape.dims[0])
        return tdi_fail(TDICT_E_SHAPE, "the values are not lists nested as %s", TDI_SHOW(shape));
    for (int64_t i = 0; shape.rank > 1 && i < shape.dims[0]; i++)
        TDI_TRY(tdi_in_member(check_nesting(tdi_json_at(json, i), tdi_shape_after(shape, 1)), i));
    return TDICT_OK;
}

tdict_status tdi_text_from_json(tdi_json *json, tdict_shape shape, bool per_element,
                                tdi_storage **out)
{
    TDI_TRY(tdi_shape_check(shape, 1));
    TDI_TRY(check_nesting(json, per_element ? shape : TDICT_NO_DIMS));
    TDI_BUFFER(scratch);
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_text_new(TDI_NO_JSON, tdi_numel(shape), &storage));
    tdi_text *text = tdi_text_of(storage);
    text->per_element = per_element;
    if (!per_element)
        TDI_TRY(tdi_text_put_json(text, TDI_EVERY_ELEMENT, json, &scratch));
    int64_t at[TDICT_MAX_RANK] = {0};
    for (int64_t i = 0; per_element && i < text->count; i++, tdi_next_coords(at, shape)) {
        tdi_json *value = json;
        for (int d = 0; d < shape.rank; d++)
            value = tdi_json_at(value, at[d]);
        TDI_TRY(tdi_text_put_json(text, i, value, &scratch));
    }
    *out = TDI_TAKE(storage);
    return TDICT_OK;
}

/* Cells may come from a file, so they are parsed rather than trusted. */
static tdict_status print_cells(const tdi_text *text, tdict_shape shape, int64_t *next,
                                tdi_buffer *out)
{
    if (!shape.rank) {
        TDI_AUTO_VALUE tdi_text_value cell = tdi_text_at(text, (*next)++);
        TDI_AUTO_JSON tdi_json *value = NULL;
        TDI_TRY(tdi_json_parse(cell.json.text, cell.json.length, &value));
        tdi_json_print(value, out);
        return tdi_buffer_status(out);
    }
    tdi_buffer_append(out, "[", 1);
    for (int64_t i = 0; i < shape.dims[0]; i++) {
        tdi_buffer_append(out, ",", i > 0);
        TDI_TRY(print_cells(text, tdi_shape_after(shape, 1), next, out));
    }
    tdi_buffer_append(out, "]", 1);
    return tdi_buffer_status(out);
}

tdict_status tdi_print_non_tensor(const tdict *td, tdict_key key, tdi_buffer *out,
                                  bool *per_element)
{
    tdi_dims shape;
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    TDI_TRY(tdi_read_text(td, key, &shape, &copy));
    *per_element = shape.rank;
    int64_t lists = 1;
    for (int d = 0; d < shape.rank && shape.size[d]; d++)
        lists *= shape.size[d];
    if (!tdi_numel(tdi_dims_shape(&shape)) && lists > MAX_EMPTY_LISTS)
        return tdi_in_path(tdi_fail(TDICT_E_LIMIT, "shape %s is too many empty lists to print",
                                    TDI_SHOW(tdi_dims_shape(&shape))),
                           key);
    return tdi_in_path(print_cells(tdi_text_of(copy), tdi_dims_shape(&shape), &(int64_t){0}, out),
                       key);
}

tdict_status tdict_get_json(const tdict *td, tdict_key key, char **out)
{
    TDI_RESULT(out);
    TDI_BUFFER(json);
    bool per_element;
    TDI_TRY(tdi_print_non_tensor(td, key, &json, &per_element));
    return tdi_buffer_take(&json, out);
}

tdict_status tdict_get_string(const tdict *td, tdict_key key, char **out)
{
    TDI_RESULT(out);
    TDI_AUTO_FREE char *json = NULL;
    TDI_AUTO_JSON tdi_json *value = NULL;
    TDI_TRY(tdict_get_json(td, key, &json));
    TDI_TRY(tdi_json_parse(json, strlen(json), &value));
    TDI_BUFFER(string);
    if (tdi_json_word(value))
        tdi_json_append_string(value, &string);
    TDI_TRY(tdi_buffer_status(&string));
    if (!string.data || strlen(string.data) != string.size)
        return tdi_in_path(tdi_fail(TDICT_E_DTYPE, "%s is not one C string; use tdict_get_json()",
                                    TDI_QUOTE(json, strlen(json))),
                           key);
    return tdi_buffer_take(&string, out);
}

/* Both spell a value in the one way that all cells use, so that equal values have equal bytes. */
typedef tdict_status spell_fn(const char *given, tdi_buffer *out);

static tdict_status spell_json(const char *json, tdi_buffer *out)
{
    TDI_AUTO_JSON tdi_json *value = NULL;
    TDI_TRY(tdi_json_parse(json, strlen(json), &value));
    tdi_json_print(value, out);
    return tdi_buffer_status(out);
}

static tdict_status spell_string(const char *string, tdi_buffer *out)
{
    if (!tdi_utf8_valid(string, strlen(string)))
        return tdi_fail(TDICT_E_ARG, "the string is not valid UTF-8");
    tdi_json_print_string(tdi_name_of(string), out);
    return tdi_buffer_status(out);
}

static tdict_status set_value(tdict *td, tdict_key key, const char *value, spell_fn *spell,
                              bool in_place)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(value);
    TDI_TRY(tdi_key_check(key));
    TDI_BUFFER(json);
    TDI_TRY(tdi_in_path(spell(value, &json), key));
    tdi_name text = {json.data, json.size};
    if (!in_place)
        return tdi_bind_one(td, key, &(tdi_value){.text = &text});
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_text_new(text, 1, &storage));
    tdi_leaf leaf;
    tdi_leaf_row_major(storage, 0, TDICT_NO_DIMS, &leaf);
    return tdi_write_entry(td, NULL, key, &leaf, false);
}

tdict_status tdict_set_json(tdict *td, tdict_key key, const char *json)
{
    return set_value(td, key, json, spell_json, false);
}

tdict_status tdict_set_json_(tdict *td, tdict_key key, const char *json)
{
    return set_value(td, key, json, spell_json, true);
}

tdict_status tdict_set_string(tdict *td, tdict_key key, const char *value)
{
    return set_value(td, key, value, spell_string, false);
}

tdict_status tdict_set_string_(tdict *td, tdict_key key, const char *value)
{
    return set_value(td, key, value, spell_string, true);
}

/* The batch size of the deepest dict that is already on the way to `key`. */
static tdict_status batch_at(const tdict *td, tdict_key key, tdi_dims *batch)
{
    for (key.count--; key.count && tdi_kind_at(td, key) != TDICT_NESTED;)
        key.count--;
    if (!key.count)
        return tdi_dims_join(batch, tdi_batch(td), TDICT_NO_DIMS);
    tdict_entry_info info;
    TDI_TRY(tdict_describe(td, key, &info));
    return tdi_dims_join(batch, tdi_shape_of(info.rank, info.shape), TDICT_NO_DIMS);
}

tdict_status tdict_set_json_in_shape(tdict *td, tdict_key key, const char *json, tdict_shape shape)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(json);
    TDI_TRY(tdi_key_check(key));
    TDI_TRY(tdi_shape_check(shape, 1));
    TDI_AUTO_JSON tdi_json *values = NULL;
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_in_path(tdi_json_parse(json, strlen(json), &values), key));
    TDI_TRY(tdi_in_path(tdi_text_from_json(values, shape, true, &storage), key));
    tdi_leaf leaf;
    tdi_leaf_row_major(storage, 0, shape, &leaf);
    return tdi_bind_one(td, key, &(tdi_value){.leaf = &leaf});
}

tdict_status tdict_set_json_per_element(tdict *td, tdict_key key, const char *json)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(json);
    TDI_TRY(tdi_key_check(key));
    tdi_dims batch;
    TDI_TRY(batch_at(td, key, &batch));
    return tdict_set_json_in_shape(td, key, json, tdi_dims_shape(&batch));
}

/* Other processes write to an arena unannounced, so only values on the heap have a version. */
bool tdict_json_version_of(const tdict *td, tdict_key key, tdict_json_version *out)
{
    tdi_leaf leaf;
    if (!td || !out || tdi_key_check(key) || tdi_find_leaf(td, key, TDICT_NON_TENSOR, &leaf) ||
        leaf.picks || tdi_text_of(leaf.storage)->arena)
        return false;
    *out = (tdict_json_version){
        {(int64_t)tdi_text_version(tdi_text_of(leaf.storage)), leaf.offset, leaf.rank}};
    int64_t *dims = out->opaque + 3;
    for (int d = 0; d < leaf.rank; d++) {
        *dims++ = leaf.size[d];
        *dims++ = leaf.stride[d];
    }
    return true;
}
