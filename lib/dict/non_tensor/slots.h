/* Long non-tensor values whose elements are overwritten again and again, as in a replay buffer
 * and the batches that are drawn from one.
 *
 * Each element has a slot as wide as the longest value allowed. Slots are a hole at the end of the
 * file, and have pages only while they hold a value. A fixed place for each needs no allocator, and
 * so leaves nothing to mend after a kill. */
#ifndef TDI_DICT_NON_TENSOR_SLOTS_H
#define TDI_DICT_NON_TENSOR_SLOTS_H

#include "dict/non_tensor/text.h"

enum { TDI_SLOT_ALIGNMENT = 4096 };

/* From one slot to the next. Wide ones are whole pages, so that they can give those back. */
static inline int64_t tdi_slot_stride(int64_t longest)
{
    return longest > TDI_SLOT_ALIGNMENT / 2 ? TDI_ROUND_UP(longest, TDI_SLOT_ALIGNMENT) : longest;
}

static inline char *tdi_slot_of(const tdi_text *text, int64_t element)
{
    return text->storage.base + text->cells.slots + element * tdi_slot_stride(text->cells.longest);
}

/* Record how long the values of `leaf` usually are, for a text that may get slots. */
void tdi_slots_sample(tdi_text *text, const tdi_leaf *leaf);

/* If that saves room, give a sampled text cells for the usual values, and return true. */
bool tdi_slots_choose(tdi_text *text, int64_t asked_width);

/* Give pages to the first `length` bytes of a slot, or take them from those that follow. */
tdict_status tdi_slot_reserve(const tdi_text *text, int64_t element, size_t length);
void tdi_slot_trim(const tdi_text *text, int64_t element, size_t length);

#endif
