#include "dict/text.h"

#include <inttypes.h>

static void destroy_text(tdi_storage *storage)
{
    tdi_text *text = tdi_text_of(storage);
    if (text->arena)
        tdi_storage_drop(text->arena, 1);
    else
        free(storage->base);
    free(text);
}

int64_t tdi_text_width_for(size_t length)
{
    return TDI_ROUND_UP((int64_t)length + 1, 8);
}

static const tdi_storage_ops text_ops = {.destroy = destroy_text};

bool tdi_is_private_text(const tdi_storage *storage)
{
    return storage->ops == &text_ops && !storage->shares_writes;
}

tdict_status tdi_text_new(tdi_name value, int64_t count, tdi_storage **out)
{
    int64_t width = tdi_text_width_for(value.length);
    TDI_AUTO_FREE char *cell = calloc(1, (size_t)width);
    tdi_text *text = cell ? malloc(sizeof *text) : NULL;
    if (!text)
        return tdi_no_memory();
    *text = (tdi_text){
        .storage = {.base = TDI_TAKE(cell), .fd = -1, .ops = &text_ops, .refs = 1},
        .count = count,
        .width = width,
        .planned_width = width,
    };
    tdi_text_store(text, 0, value);
    *out = &text->storage;
    return TDICT_OK;
}

tdi_name tdi_text_at(const tdi_text *text, int64_t element)
{
    const char *cell = text->storage.base + (text->per_element ? element * text->width : 0);
    return *cell ? (tdi_name){cell, strnlen(cell, (size_t)text->width - 1)} : (tdi_name){"null", 4};
}

void tdi_text_store(tdi_text *text, int64_t cell, tdi_name value)
{
    /* Only the old value needs clearing, which leaves the pages of wide cells untouched. */
    char *at = text->storage.base + cell * text->width;
    size_t old_length = strnlen(at, (size_t)text->width - 1);
    memcpy(at, value.text, value.length);
    memset(at + value.length, 0, TDI_MAX(old_length, value.length) - value.length + 1);
}

tdict_status tdi_text_reserve(tdi_text *text, int64_t width, bool per_element)
{
    if (width <= text->width && per_element <= text->per_element)
        return TDICT_OK;
    width = TDI_MAX(width, text->width);
    int64_t cells = tdi_text_cells(text->count, per_element || text->per_element);
    char *grown = cells <= TDI_MAX_BYTES / width ? calloc((size_t)cells, (size_t)width) : NULL;
    if (!grown)
        return tdi_fail(TDICT_E_NO_MEMORY, "no memory for %" PRId64 " values of %" PRId64 " bytes",
                        cells, width);
    for (int64_t i = 0; i < tdi_text_cells(text->count, text->per_element); i++) {
        const char *cell = text->storage.base + i * text->width;
        memcpy(grown + i * width, cell, strlen(cell) + 1);
    }
    free(text->storage.base);
    text->storage.base = grown;
    text->width = width;
    return TDICT_OK;
}

void tdi_text_spread(tdi_text *text)
{
    const char *first = text->storage.base;
    for (int64_t i = 1; !text->per_element && *first && i < text->count; i++)
        tdi_text_store(text, i, tdi_text_at(text, 0));
    text->per_element = true;
}

tdict_status tdi_text_grow(tdi_text *text, int64_t width, bool per_element)
{
    TDI_TRY(tdi_text_reserve(text, width, per_element));
    if (per_element)
        tdi_text_spread(text);
    return TDICT_OK;
}

void tdi_text_settle(tdi_text *text, tdi_storage *arena, int64_t data_offset)
{
    free(text->storage.base);
    text->arena = tdi_storage_retain(arena);
    text->storage.base = arena->base + data_offset + text->planned_offset;
    text->storage.backing = arena->backing;
    text->storage.read_only = arena->read_only;
    text->storage.shares_writes = arena->shares_writes;
    text->width = text->planned_width;
    text->per_element = text->planned_per_element;
}

bool tdi_texts_agree(const tdi_leaf *a, const tdi_leaf *b)
{
    const tdi_text *left = tdi_text_of(a->storage), *right = tdi_text_of(b->storage);
    int64_t at[TDICT_MAX_RANK] = {0};
    if (!tdi_numel(tdi_leaf_shape(a)))
        return true;
    do {
        if (!tdi_same_name(tdi_text_at(left, tdi_leaf_offset(a, at)),
                           tdi_text_at(right, tdi_leaf_offset(b, at))))
            return false;
    } while ((left->per_element || right->per_element) && tdi_next_coords(at, tdi_leaf_shape(a)));
    return true;
}
