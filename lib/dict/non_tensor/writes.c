/* Writing to non-tensor entries as part of a transaction. */
#include "dict/non_tensor/cells.h"
#include "dict/non_tensor/slots.h"

typedef struct text_write {
    tdi_text *text;
    const tdi_field *field;
    int64_t element;
    tdi_string *value;
} text_write;

/* The loop variable is `write`. */
#define EACH_WRITE(buffer)                                                                         \
    for (text_write *write = (text_write *)(buffer)->data,                                         \
                    *end_ = write ? write + TDI_ITEMS(buffer, text_write) : NULL;                  \
         write != end_; write++)

static tdi_name json_of(const text_write *write)
{
    return (tdi_name){write->value->text, write->value->length};
}

static bool holds(const tdi_text *text, int64_t element, tdi_name json)
{
    TDI_AUTO_VALUE tdi_text_value present = tdi_text_at(text, element);
    return tdi_same_name(present.json, json);
}

/* A value in an arena is copied, since the transaction may overwrite it. Equal values in a row
 * share one copy. */
static tdi_string *hold(const tdi_buffer *writes, tdi_text_value *value)
{
    if (value->held)
        return TDI_TAKE(value->held);
    const text_write *last = writes->size ? (text_write *)(writes->data + writes->size) - 1 : NULL;
    if (!last || !tdi_same_name(json_of(last), value->json))
        return tdi_string_new(value->json);
    tdi_ref_add(&last->value->refs, 1);
    return last->value;
}

static tdict_status add_write(tdi_buffer *writes, const tdi_leaf *dst, int64_t element,
                              const tdi_text *from, int64_t from_element)
{
    TDI_AUTO_VALUE tdi_text_value value = tdi_text_at(from, from_element);
    text_write write = {tdi_text_of(dst->storage), dst->field, element, hold(writes, &value)};
    if (!write.value)
        return tdi_no_memory();
    tdi_buffer_append(writes, &write, sizeof write);
    if (writes->failed)
        tdi_string_release(write.value);
    return tdi_buffer_status(writes);
}

/* Whether a write can be skipped because a single-valued entry has that value already. It cannot if
 * it might overrule an earlier write. */
static bool is_needless(tdi_text_writes *self, const tdi_text *to, const tdi_text *from)
{
    uint64_t mark = 1ull << ((uintptr_t)to * 0x9E3779B97F4A7C15u >> 58);
    if (!from->per_element && !(self->touched & mark)) {
        TDI_AUTO_VALUE tdi_text_value value = tdi_text_at(from, 0);
        if (holds(to, 0, value.json))
            return true;
    }
    self->touched |= mark;
    return false;
}

tdict_status tdi_text_writes_add(tdi_text_writes *self, const tdi_leaf *dst, const tdi_leaf *src)
{
    const tdi_text *to = tdi_text_of(dst->storage), *from = tdi_text_of(src->storage);
    tdict_shape shape = tdi_leaf_shape(dst);
    int64_t count = tdi_numel(shape), at[TDICT_MAX_RANK] = {0};
    bool is_fixed = to->arena || to->storage.read_only, stays_single = is_fixed && !to->per_element;
    if (stays_single && is_needless(self, to, from))
        return TDICT_OK;
    tdi_buffer *writes = stays_single ? &self->to_single : &self->writes;
    bool is_whole = count == to->count && !dst->picks;
    if (is_whole && (!from->per_element || !shape.rank) && (stays_single || !is_fixed))
        return add_write(writes, dst, TDI_EVERY_ELEMENT, from, tdi_leaf_offset(src, at));
    do
        TDI_TRY(add_write(writes, dst, tdi_leaf_offset(dst, at), from, tdi_leaf_offset(src, at)));
    while (tdi_next_coords(at, shape));
    return TDICT_OK;
}

static tdict_status prepare_write(const text_write *write, int64_t element)
{
    tdi_text *text = write->text;
    if (text->storage.read_only)
        return holds(text, TDI_MAX(element, 0), json_of(write))
                   ? TDICT_OK
                   : tdi_fail(TDICT_E_READ_ONLY, "a non-tensor entry is read-only");
    if (text->arena)
        return tdi_cell_reserve(text, element, write->value->length);
    return element == TDI_EVERY_ELEMENT ? TDICT_OK : tdi_text_reserve(text);
}

/* The writes to one single value, in order of element, must leave it single. */
static tdict_status prepare_single(const text_write *writes, size_t count)
{
    bool alike = true;
    int64_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        alike &= tdi_same_name(json_of(&writes[i]), json_of(writes));
        covered += !i || writes[i].element != writes[i - 1].element;
    }
    bool is_whole = writes->element == TDI_EVERY_ELEMENT || covered == writes->text->count;
    if (alike && (is_whole || holds(writes->text, 0, json_of(writes))))
        return prepare_write(writes, TDI_EVERY_ELEMENT);
    if (writes->text->storage.read_only)
        return tdi_fail(TDICT_E_READ_ONLY, "a non-tensor entry is read-only");
    return tdi_fail(TDICT_E_NO_SPACE,
                    "a shared or mapped non-tensor entry has one value for the whole batch and "
                    "no room for one per element; set tdict_place.non_tensor_bytes when making "
                    "or moving the dict");
}

static int by_text_and_element(const void *left, const void *right)
{
    const text_write *a = left, *b = right;
    if (a->text != b->text)
        return TDI_COMPARE((uintptr_t)a->text, (uintptr_t)b->text);
    return TDI_COMPARE(a->element, b->element);
}

static tdict_status in_entry(tdict_status status, const text_write *write)
{
    return write->field ? tdi_in_name(status, write->field->name) : status;
}

static tdict_status prepare_singles(const tdi_text_writes *self)
{
    text_write *singles = (text_write *)self->to_single.data;
    size_t count = TDI_ITEMS(&self->to_single, text_write);
    if (count)
        qsort(singles, count, sizeof *singles, by_text_and_element);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && singles[end].text == singles[first].text)
            end++;
        TDI_TRY(in_entry(prepare_single(singles + first, end - first), singles + first));
    }
    return TDICT_OK;
}

tdict_status tdi_text_writes_prepare(tdi_text_writes *self)
{
    TDI_TRY(prepare_singles(self));
    EACH_WRITE (&self->writes)
        TDI_TRY(in_entry(prepare_write(write, write->element), write));
    return TDICT_OK;
}

tdict_status tdi_text_writes_dry_run(const tdi_text_writes *self, int64_t *slot_bytes)
{
    TDI_TRY(prepare_singles(self));
    EACH_WRITE (&self->writes) {
        int64_t length = (int64_t)write->value->length;
        TDI_TRY(in_entry(tdi_cell_check_fits(write->text, (size_t)length), write));
        if (length >= write->text->cells.width)
            *slot_bytes += tdi_slot_stride(length);
    }
    return TDICT_OK;
}

static void apply(const tdi_buffer *writes)
{
    EACH_WRITE (writes) {
        if (write->text->storage.read_only)
            continue;
        if (write->text->arena)
            tdi_cell_set(write->text, write->element, json_of(write));
        else
            tdi_text_set(write->text, write->element, TDI_TAKE(write->value));
    }
}

void tdi_text_writes_apply(tdi_text_writes *self)
{
    apply(&self->to_single);
    apply(&self->writes);
}

static void free_writes(tdi_buffer *writes)
{
    EACH_WRITE (writes)
        tdi_string_release(write->value);
    tdi_buffer_free(writes);
}

void tdi_text_writes_free(tdi_text_writes *self)
{
    free_writes(&self->to_single);
    free_writes(&self->writes);
}
