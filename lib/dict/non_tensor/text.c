/* Non-tensor values on the heap. */
#include "dict/non_tensor/text.h"

#include "base/fork_generation.h"
#include "dict/non_tensor/cells.h"

#include <inttypes.h>
#include <sched.h>

tdi_string *tdi_string_new(tdi_name json)
{
    tdi_string *string = malloc(sizeof *string + json.length + 1);
    if (!string)
        return NULL;
    *string = (tdi_string){.refs = 1, .length = json.length};
    memcpy(string->text, json.text, json.length);
    string->text[json.length] = '\0';
    return string;
}

void tdi_string_release(tdi_string *string)
{
    if (string && tdi_ref_drop(&string->refs, 1))
        free(string);
}

/* A spin lock, held for a few instructions that each leave the text consistent. It stores the fork
 * generation, so that a child can take over a lock that a thread of its parent held. */
static tdi_text *lock(const tdi_text *shared)
{
    tdi_text *text = (tdi_text *)shared;
    unsigned now = tdi_fork_generation();
    while (atomic_exchange_explicit(&text->lock, now, memory_order_acquire) == now)
        sched_yield();
    return text;
}

static void unlock(tdi_text **text)
{
    atomic_store_explicit(&(*text)->lock, 0, memory_order_release);
}

// NOLINTNEXTLINE(*-macro-*)
#define LOCKED(name, text) TDI_CLEANUP(unlock) tdi_text *name = lock(text)

static void destroy_text(tdi_storage *storage)
{
    tdi_text *text = tdi_text_of(storage);
    for (int64_t i = 0; text->own && i < text->count; i++)
        tdi_string_release(text->own[i]);
    tdi_string_release(text->common);
    tdi_storage_drop(text->arena, 1);
    free(text->own);
    free(text);
}

static const tdi_storage_ops text_ops = {.destroy = destroy_text};

bool tdi_is_private_text(const tdi_storage *storage)
{
    return storage->ops == &text_ops && !storage->shares_writes;
}

tdict_status tdi_text_new(tdi_name json, int64_t count, tdi_storage **out)
{
    TDI_AUTO_FREE tdi_string *common = json.length ? tdi_string_new(json) : NULL;
    tdi_text *text = common || !json.length ? malloc(sizeof *text) : NULL;
    if (!text)
        return tdi_no_memory();
    *text = (tdi_text){
        .storage = {.base = (char *)text, .fd = -1, .ops = &text_ops, .refs = 1},
        .count = count,
        .cells.longest = tdi_width_for(json.length),
        .common = TDI_TAKE(common),
    };
    *out = &text->storage;
    return TDICT_OK;
}

tdi_text_value tdi_text_at(const tdi_text *text, int64_t element)
{
    if (text->arena)
        return (tdi_text_value){.json = tdi_cell_at(text, element)};
    LOCKED(self, text);
    tdi_string *own = self->own ? self->own[element] : NULL, *string = own ? own : self->common;
    if (!string)
        return (tdi_text_value){.json = TDI_NULL_JSON};
    tdi_ref_add(&string->refs, 1);
    return (tdi_text_value){{string->text, string->length}, string};
}

static bool has_own(const tdi_text *text)
{
    LOCKED(self, text);
    return self->own;
}

bool tdi_text_is_blank(const tdi_text *text)
{
    LOCKED(self, text);
    return self->per_element && !self->arena && !self->own && !self->common;
}

tdict_status tdi_text_reserve(tdi_text *text)
{
    if (has_own(text))
        return TDICT_OK;
    TDI_AUTO_FREE tdi_string **own = calloc((size_t)text->count, sizeof(tdi_string *));
    if (!own)
        return tdi_fail(TDICT_E_NO_MEMORY, "no memory for %" PRId64 " values", text->count);
    LOCKED(self, text);
    if (!self->own)
        self->own = TDI_TAKE(own);
    return TDICT_OK;
}

static tdi_string *exchange(tdi_text *text, int64_t element, tdi_string *value)
{
    LOCKED(self, text);
    self->version = 0;
    if (value)
        self->cells.longest = TDI_MAX(self->cells.longest, tdi_width_for(value->length));
    TDI_SWAP(value, *(element == TDI_EVERY_ELEMENT ? &self->common : &self->own[element]));
    return value;
}

void tdi_text_set(tdi_text *text, int64_t element, tdi_string *value)
{
    if (element != TDI_EVERY_ELEMENT && !text->per_element)
        text->per_element = true;
    tdi_string_release(exchange(text, element, value));
    if (element == TDI_EVERY_ELEMENT && has_own(text))
        for (int64_t i = 0; i < text->count; i++)
            tdi_string_release(exchange(text, i, NULL));
}

tdict_status tdi_text_put(tdi_text *text, int64_t element, tdi_name json)
{
    if (element != TDI_EVERY_ELEMENT)
        TDI_TRY(tdi_text_reserve(text));
    tdi_string *value = tdi_string_new(json);
    if (!value)
        return tdi_no_memory();
    tdi_text_set(text, element, value);
    return TDICT_OK;
}

tdi_cells tdi_text_room_of(const tdi_text *text)
{
    LOCKED(self, text);
    /* The cell of a single value is as wide as that value was, which says nothing of others. */
    return (tdi_cells){.width = self->per_element && !self->cells.slots ? self->cells.width : 0,
                       .longest = self->cells.longest,
                       .inherited =
                           self->cells.slots ? self->cells.longest : self->cells.inherited};
}

uint64_t tdi_text_version(const tdi_text *text)
{
    static _Atomic uint64_t latest;
    LOCKED(self, text);
    if (!self->version)
        self->version = ++latest;
    return self->version;
}

int64_t tdi_text_bytes(const tdi_text *text)
{
    if (text->arena)
        return tdi_cells_bytes(text);
    int64_t bytes = 0, count = has_own(text) ? text->count : 1;
    for (int64_t i = 0; i < count; i++) {
        TDI_AUTO_VALUE tdi_text_value value = tdi_text_at(text, i);
        bytes += (int64_t)(sizeof(tdi_string *) + sizeof(tdi_string) + value.json.length);
    }
    return bytes;
}

bool tdi_texts_agree(const tdi_leaf *a, const tdi_leaf *b)
{
    const tdi_text *left = tdi_text_of(a->storage), *right = tdi_text_of(b->storage);
    int64_t at[TDICT_MAX_RANK] = {0};
    if (!tdi_numel(tdi_leaf_shape(a)))
        return true;
    do {
        TDI_AUTO_VALUE tdi_text_value one = tdi_text_at(left, tdi_leaf_offset(a, at));
        TDI_AUTO_VALUE tdi_text_value other = tdi_text_at(right, tdi_leaf_offset(b, at));
        if (!tdi_same_name(one.json, other.json))
            return false;
    } while ((left->per_element || right->per_element) && tdi_next_coords(at, tdi_leaf_shape(a)));
    return true;
}
