/* Writing to non-tensor entries as part of a plan. */
#include "dict/text.h"

#include <inttypes.h>

enum { EVERY_ELEMENT = -1 };

typedef struct text_write {
    tdi_text *text;
    const tdi_field *field;
    int64_t element;
    size_t order;
    size_t value_at, length;
    bool spreads; /* the text must become per element first */
} text_write;

static tdi_name value_of(const tdi_text_writes *pending, const text_write *write)
{
    return (tdi_name){pending->values.data + write->value_at, write->length};
}

static void add_write(tdi_text_writes *pending, const tdi_leaf *dst, int64_t element,
                      tdi_name value)
{
    size_t order = TDI_ITEMS(&pending->writes, text_write);
    text_write write = {tdi_text_of(dst->storage), dst->field,   element, order,
                        pending->values.size,      value.length, false};
    const text_write *last = order ? (text_write *)pending->writes.data + order - 1 : NULL;
    if (last && !pending->values.failed && tdi_same_name(value_of(pending, last), value))
        write.value_at = last->value_at;
    else
        tdi_buffer_append(&pending->values, value.text, value.length);
    tdi_buffer_append(&pending->writes, &write, sizeof write);
}

tdict_status tdi_text_writes_add(tdi_text_writes *pending, const tdi_leaf *dst, const tdi_leaf *src)
{
    const tdi_text *to = tdi_text_of(dst->storage);
    const tdi_text *from = tdi_text_of(src->storage);
    tdict_shape shape = tdi_leaf_shape(dst);
    int64_t count = tdi_numel(shape), at[TDICT_MAX_RANK] = {0};
    bool one_for_one = !to->per_element && !from->per_element;
    uint64_t mark = 1ull << ((uintptr_t)to * 0x9E3779B97F4A7C15u >> 58);
    /* The value that it has already matters only if it might overrule an earlier write. */
    if (one_for_one && !(pending->touched & mark) &&
        tdi_same_name(tdi_text_at(to, 0), tdi_text_at(from, 0)))
        return TDICT_OK;
    pending->touched |= mark;
    if (one_for_one && count == to->count && !dst->picks) {
        add_write(pending, dst, EVERY_ELEMENT, tdi_text_at(from, 0));
    } else {
        for (int64_t i = 0; i < count && !pending->writes.failed; i++, tdi_next_coords(at, shape))
            add_write(pending, dst, tdi_leaf_offset(dst, at),
                      tdi_text_at(from, tdi_leaf_offset(src, at)));
    }
    TDI_TRY(tdi_buffer_status(&pending->writes));
    return tdi_buffer_status(&pending->values);
}

static int by_order(const void *left, const void *right)
{
    const text_write *a = left, *b = right;
    return TDI_ORDER(a->order, b->order);
}

static int by_text_and_element(const void *left, const void *right)
{
    const text_write *a = left, *b = right;
    if (a->text != b->text)
        return TDI_ORDER((uintptr_t)a->text, (uintptr_t)b->text);
    return TDI_ORDER(a->element, b->element);
}

static tdict_status no_room(const tdi_text *text, size_t longest, bool per_element)
{
    if (per_element && !text->per_element)
        return tdi_fail(TDICT_E_NO_SPACE,
                        "a shared or mapped non-tensor entry has one value for the whole batch and "
                        "no room for one per element; set tdict_place.non_tensor_bytes when making "
                        "or moving the dict");
    return tdi_fail(TDICT_E_NO_SPACE,
                    "a value of %zu bytes does not fit the %" PRId64 " that a shared or mapped "
                    "non-tensor entry has; make the dict with a larger non_tensor_bytes",
                    longest, text->width - 1);
}

/* Make room for all the writes to one text, which are in order of element. */
static tdict_status prepare_text(const tdi_text_writes *pending, text_write *writes, size_t count)
{
    tdi_text *text = writes->text;
    bool changes = false, alike = true;
    size_t longest = 0;
    int64_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        tdi_name value = value_of(pending, &writes[i]);
        changes |= !tdi_same_name(value, tdi_text_at(text, writes[i].element));
        alike &= tdi_same_name(value, value_of(pending, writes));
        longest = TDI_MAX(longest, value.length);
        covered += !i || writes[i].element != writes[i - 1].element;
    }
    if (!changes)
        return TDICT_OK;
    if (text->storage.read_only)
        return tdi_fail(TDICT_E_READ_ONLY, "a non-tensor entry is read-only");
    bool whole = writes->element == EVERY_ELEMENT || covered == text->count;
    bool per_element = text->per_element || !alike || !whole;
    int64_t width = tdi_text_width_for(longest);
    if (text->arena && (width > text->width || per_element != text->per_element))
        return no_room(text, longest, per_element);
    for (size_t i = 0; i < count; i++)
        writes[i].spreads = per_element && !text->per_element;
    /* Doubling keeps a series of ever longer values linear. */
    return tdi_text_reserve(text, width > text->width ? TDI_MAX(width, 2 * text->width) : width,
                            per_element);
}

tdict_status tdi_text_writes_prepare(tdi_text_writes *pending)
{
    text_write *writes = (text_write *)pending->writes.data;
    size_t count = TDI_ITEMS(&pending->writes, text_write);
    if (!count)
        return TDICT_OK;
    qsort(writes, count, sizeof *writes, by_text_and_element);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && writes[end].text == writes[first].text)
            end++;
        tdict_status status = prepare_text(pending, writes + first, end - first);
        if (status)
            return writes[first].field ? tdi_in_name(status, writes[first].field->name) : status;
    }
    qsort(writes, count, sizeof *writes, by_order);
    return TDICT_OK;
}

static void store_if_new(tdi_text *text, int64_t cell, tdi_name value)
{
    /* Checked again because another process may have written since the plan was prepared. */
    bool fits = !text->storage.read_only && (int64_t)value.length < text->width;
    if (fits && !tdi_same_name(value, tdi_text_at(text, cell)))
        tdi_text_store(text, cell, value);
}

void tdi_text_writes_apply(const tdi_text_writes *pending)
{
    const text_write *writes = (const text_write *)pending->writes.data;
    for (size_t i = 0; i < TDI_ITEMS(&pending->writes, text_write); i++) {
        tdi_text *text = writes[i].text;
        tdi_name value = value_of(pending, &writes[i]);
        if (writes[i].spreads)
            tdi_text_spread(text);
        if (!text->per_element)
            store_if_new(text, 0, value);
        else if (writes[i].element != EVERY_ELEMENT)
            store_if_new(text, writes[i].element, value);
        else
            for (int64_t cell = 0; cell < text->count; cell++)
                store_if_new(text, cell, value);
    }
}

void tdi_text_writes_free(tdi_text_writes *pending)
{
    tdi_buffer_free(&pending->writes);
    tdi_buffer_free(&pending->values);
}
