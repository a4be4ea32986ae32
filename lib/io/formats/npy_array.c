#include "io/formats/npy_array.h"

#include "base/utf8.h"
#include "dict/non_tensor/text.h"

#include <inttypes.h>

/* The key of a time's unit is that of its integers with this added. */
#define UNIT_SUFFIX ":unit"

/* About the most that a field takes, which is as a nested dict, and the least that a string does.
 */
enum { FIELD_BYTES = 2048, STRING_BYTES = sizeof(tdi_string *) + sizeof(tdi_string) };

bool tdi_npy_array_is_wanted(const tdict *wanted, tdi_name key, const tdict **inside)
{
    char unit[TDICT_MAX_KEY_BYTES + sizeof UNIT_SUFFIX];
    if (tdi_is_wanted(wanted, key, inside))
        return true;
    if (key.length > TDICT_MAX_KEY_BYTES)
        return false;
    memcpy(mempcpy(unit, key.text, key.length), UNIT_SUFFIX, sizeof UNIT_SUFFIX);
    return tdi_is_wanted(wanted, (tdi_name){unit, key.length + strlen(UNIT_SUFFIX)}, NULL);
}

static tdict_status add_unit(tdi_reader *reader, const tdi_npy_field *field, tdict *td,
                             tdi_name key)
{
    if (field->kind != TDI_NPY_DATETIME && field->kind != TDI_NPY_TIMEDELTA)
        return TDICT_OK;
    TDI_BUFFER(name);
    TDI_BUFFER(json);
    TDI_AUTO_STORAGE tdi_storage *text = NULL;
    tdi_buffer_append(&name, key.text, key.length);
    tdi_buffer_printf(&name, UNIT_SUFFIX);
    tdi_buffer_printf(&json, "\"%s64%.*s\"",
                      field->kind == TDI_NPY_DATETIME ? "datetime" : "timedelta",
                      (int)field->unit.length, field->unit.text);
    TDI_TRY(tdi_buffer_status(&name));
    TDI_TRY(tdi_buffer_status(&json));
    TDI_TRY(tdi_text_new((tdi_name){json.data, json.size}, tdi_numel(tdi_batch(td)), &text));
    return tdi_add_text(reader, td, (tdi_name){name.data, name.size}, text, tdi_batch(td));
}

/* Strings */

/* NumPy pads with NULs, and takes none at the end for part of the string. */
static tdi_name without_padding(const char *item, int64_t bytes, int64_t character_bytes)
{
    while (bytes && !item[bytes - 1])
        bytes--;
    return (tdi_name){item, (size_t)TDI_ROUND_UP(bytes, character_bytes)};
}

/* A code point that is too large becomes a surrogate, which is not UTF-8 either. */
static void append_utf32(tdi_name string, bool big_endian, tdi_buffer *out)
{
    for (size_t at = 0; at < string.length; at += sizeof(uint32_t)) {
        uint32_t point;
        char bytes[4];
        memcpy(&point, string.text + at, sizeof point);
        point = big_endian ? __builtin_bswap32(point) : point;
        tdi_buffer_append(out, bytes, tdi_utf8_encode(point > 0x10FFFF ? 0xD800 : point, bytes));
    }
}

static tdict_status fill_text(const tdi_npy_field *field, const tdi_leaf *items, int64_t budget,
                              tdi_text *text)
{
    enum { MOST_COPIES = 24 }; /* an escape takes six bytes, and lies in several buffers */
    TDI_BUFFER(utf8);
    TDI_BUFFER(json);
    bool is_unicode = field->kind == TDI_NPY_UNICODE;
    const char *base = tdi_storage_if_loaded(items->storage)->base;
    int64_t at[TDICT_MAX_RANK] = {0};
    for (int64_t i = 0; i < text->count; i++, tdi_next_coords(at, tdi_leaf_shape(items))) {
        tdi_name string = without_padding(base + tdi_leaf_offset(items, at), field->item_bytes,
                                          is_unicode ? sizeof(uint32_t) : 1);
        if ((int64_t)string.length > budget / MOST_COPIES)
            return tdi_too_much_structure();
        if (is_unicode && string.length) {
            tdi_buffer_truncate(&utf8, 0);
            append_utf32(string, field->big_endian, &utf8);
            TDI_TRY(tdi_buffer_status(&utf8));
            string = (tdi_name){utf8.data, utf8.size};
        }
        if (!tdi_utf8_valid(string.text, string.length))
            return tdi_fail(TDICT_E_UNSUPPORTED, "string %" PRId64 " is not %s", i,
                            is_unicode ? "valid Unicode" : "UTF-8; save bytes as uint8");
        tdi_buffer_truncate(&json, 0);
        tdi_json_print_string(string, &json);
        TDI_TRY(tdi_buffer_status(&json));
        budget -= (int64_t)json.size;
        TDI_TRY(tdi_text_put(text, items->rank ? i : TDI_EVERY_ELEMENT,
                             (tdi_name){json.data, json.size}));
    }
    return TDICT_OK;
}

static tdict_status add_strings(tdi_reader *reader, const tdi_npy_field *field,
                                const tdi_leaf *items, tdict *td, tdi_name key)
{
    int64_t count = tdi_numel(tdi_leaf_shape(items));
    if (count > reader->budget / STRING_BYTES)
        return tdi_too_much_structure();
    TDI_AUTO_STORAGE tdi_storage *text = NULL;
    TDI_TRY(tdi_stored_load(items->storage));
    TDI_TRY(tdi_text_new(TDI_NO_JSON, count, &text));
    tdi_text_of(text)->per_element = items->rank > 0;
    TDI_TRY(fill_text(field, items, reader->budget - count * STRING_BYTES, tdi_text_of(text)));
    return tdi_add_text(reader, td, key, text, tdi_leaf_shape(items));
}

/* Fields. `items` has the shape, strides and offset of their items, whatever those hold. */

static tdict_status append_dims(tdi_leaf *items, const tdi_npy_field *field, bool fortran_order)
{
    int first = items->rank, rank = field->shape.rank;
    TDI_TRY(tdi_rank_check(first + rank));
    int64_t stride = field->item_bytes;
    for (int i = 0; i < rank; i++) {
        int d = fortran_order ? i : rank - 1 - i;
        items->size[first + d] = field->shape.size[d];
        items->stride[first + d] = stride;
        items->pick_step[first + d] = 0;
        stride *= TDI_MAX(field->shape.size[d], 1);
    }
    items->rank += rank;
    return tdi_shape_check(tdi_leaf_shape(items), TDI_MAX(field->item_bytes, 1));
}

static tdict_status add_record(tdi_reader *reader, const tdi_npy_field *record,
                               const tdi_leaf *items, tdict *td, tdi_name key, const tdict *wanted);

static tdict_status add_items(tdi_reader *reader, const tdi_npy_field *field, const tdi_leaf *items,
                              tdict *td, tdi_name key, const tdict *wanted)
{
    if (field->kind == TDI_NPY_UNSUPPORTED)
        return tdi_fail(TDICT_E_UNSUPPORTED, "NumPy's dtype %s is not supported",
                        TDI_QUOTE(field->code.text, field->code.length));
    if (field->kind == TDI_NPY_RECORD)
        return add_record(reader, field, items, td, key, wanted);
    if (!field->dtype)
        return add_strings(reader, field, items, td, key);
    tdi_leaf leaf = *items;
    leaf.dtype = field->dtype;
    TDI_AUTO_STORAGE tdi_storage *held = NULL;
    TDI_TRY(tdi_stored_field(reader, field->big_endian, &leaf, &held));
    TDI_TRY(tdi_add_leaf(td, key, &leaf));
    return add_unit(reader, field, td, key);
}

static tdict_status add_field(tdi_reader *reader, const tdi_npy_field *field,
                              const tdi_leaf *records, tdict *td, const tdict *wanted)
{
    tdi_name key = field->name;
    if (!tdi_npy_array_is_wanted(wanted, key, &wanted))
        return TDICT_OK;
    tdi_leaf items = *records;
    TDI_TRY(tdi_reader_charge(reader, 1, FIELD_BYTES + (int64_t)key.length));
    TDI_TRY(append_dims(&items, field, false));
    items.offset += tdi_numel(tdi_leaf_shape(&items)) ? field->offset : 0;
    return add_items(reader, field, &items, td, key, wanted);
}

static tdict_status add_record(tdi_reader *reader, const tdi_npy_field *record,
                               const tdi_leaf *items, tdict *td, tdi_name key, const tdict *wanted)
{
    TDI_AUTO_DICT tdict *child = NULL;
    TDI_TRY(tdict_new(tdi_leaf_shape(items), &child));
    for (const tdi_npy_field *it = record + 1; it != record + record->extent; it += it->extent)
        TDI_TRY(tdi_in_name(add_field(reader, it, items, child, wanted), it->name));
    return tdi_add_child(td, key, child);
}

tdict_status tdi_npy_array_add(tdi_reader *reader, const tdi_stored *stored,
                               const tdi_npy_header *header, tdict *td, tdi_name key,
                               const tdict *wanted)
{
    if (header->is_pickle) {
        TDI_AUTO_FREE char *name = strndup(key.text, key.length);
        return name ? tdi_reader_skip_pickle(reader, name) : tdi_no_memory();
    }
    const tdi_npy_field *array = header->array;
    tdi_leaf items;
    tdi_leaf_row_major(NULL, array->dtype, TDICT_NO_DIMS, &items);
    TDI_TRY(append_dims(&items, array, header->fortran_order));
    if (array->dtype) {
        tdi_stored numbers = *stored;
        numbers.big_endian = array->big_endian;
        TDI_TRY(tdi_add_stored(reader, td, key, &numbers, &items));
        return add_unit(reader, array, td, key);
    }
    int64_t size = tdi_numel(tdi_leaf_shape(&items)) * array->item_bytes;
    tdi_leaf bytes;
    tdi_leaf_row_major(NULL, TDICT_UINT8, tdi_shape_of(1, &size), &bytes);
    TDI_AUTO_STORAGE tdi_storage *held = NULL;
    TDI_TRY(tdi_stored_leaf(reader, stored, &bytes, &held));
    items.storage = held;
    items.base = bytes.base;
    items.offset = bytes.offset;
    return add_items(reader, array, &items, td, key, wanted);
}
