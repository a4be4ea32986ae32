#include "dict/non_tensor/slots.h"

#include "dict/non_tensor/cells.h"
#include "storage/mapping.h"

/* No more than a quarter of the values can be over four times their mean. */
enum { SAMPLED = 4096, TIMES_THE_MEAN = 4 };

void tdi_slots_sample(tdi_text *text, const tdi_leaf *leaf)
{
    const tdi_text *source = tdi_text_of(leaf->storage);
    int64_t at[TDICT_MAX_RANK] = {0};
    text->may_have_slots = true;
    if (source->cells.slots) { /* the same width again, whatever rows it has just now */
        text->sampled_values++;
        text->sampled_bytes += (source->cells.width - 1) / TIMES_THE_MEAN;
        return;
    }
    for (int64_t left = TDI_MIN(tdi_numel(tdi_leaf_shape(leaf)), SAMPLED); left--;) {
        TDI_AUTO_VALUE tdi_text_value value = tdi_text_at(source, tdi_leaf_offset(leaf, at));
        if (!tdi_same_name(value.json, TDI_NULL_JSON)) {
            text->sampled_values++;
            text->sampled_bytes += (int64_t)value.json.length;
        }
        tdi_next_coords(at, tdi_leaf_shape(leaf));
    }
}

bool tdi_slots_choose(tdi_text *text, int64_t asked_width)
{
    const tdi_cells *cells = &text->cells;
    int64_t longest = TDI_MAX(TDI_MAX(cells->longest, cells->inherited), asked_width);
    longest = TDI_MAX(longest, cells->width);
    int64_t mean = text->sampled_bytes / TDI_MAX(text->sampled_values, 1);
    int64_t width = TDI_MAX(tdi_width_for((size_t)(TIMES_THE_MEAN * mean)), TDI_SMALLEST_CELL);
    if (!text->may_have_slots || longest <= TDI_MOST_WASTE * width ||
        (text->count <= TDI_SMALL_CELLS / longest && !text->keeps_slots))
        return false;
    text->cells = (tdi_cells){.width = width, .longest = longest};
    return true;
}

tdict_status tdi_slot_reserve(const tdi_text *text, int64_t element, size_t length)
{
    tdi_storage *arena = text->arena;
    int fd;
    if (!arena->shares_writes)
        return TDICT_OK;
    TDI_TRY(tdi_storage_fd(arena, &fd));
    return tdi_reserve_within(fd, tdi_slot_of(text, element) - arena->base, (int64_t)length);
}

void tdi_slot_trim(const tdi_text *text, int64_t element, size_t length)
{
    if (text->arena->shares_writes)
        tdi_punch_hole(tdi_slot_of(text, element) + length, tdi_slot_of(text, element + 1));
}
