/* Non-tensor values in an arena, as docs/reference/native-format.md lays them out. */
#ifndef TDI_DICT_NON_TENSOR_CELLS_H
#define TDI_DICT_NON_TENSOR_CELLS_H

#include "dict/non_tensor/text.h"

#define TDI_NULL_JSON ((tdi_name){"null", 4})

/* Cells as wide as the longest value let any element take any of the values. They are chosen if
 * they need at most TDI_MOST_WASTE times the smallest layout, or TDI_SMALL_CELLS bytes in all. */
enum { TDI_MOST_WASTE = 2, TDI_SMALL_CELLS = 64 << 10 };

/* The width of a cell for a value of `length` bytes. */
static inline int64_t tdi_width_for(size_t length)
{
    return TDI_ROUND_UP((int64_t)length + 1, 8);
}

/* There is always a cell 0 to read, even in an empty batch. */
static inline int64_t tdi_cell_count(const tdi_text *text)
{
    return text->per_element && text->count ? text->count : 1;
}

static inline void tdi_cells_widen(tdi_cells *cells, tdi_cells other)
{
    cells->width = TDI_MAX(cells->width, other.width);
    cells->longest = TDI_MAX(cells->longest, other.longest);
    cells->overflow = TDI_MAX(cells->overflow, other.overflow);
    cells->inherited = TDI_MAX(cells->inherited, other.inherited);
}

/* The bytes of the cells and the overflow area; INT64_MAX if there are too many. */
int64_t tdi_cells_bytes(const tdi_text *text);

/* Count the values of `leaf` towards the room of a text that is to receive them. Elements that are
 * never measured may later get any value, and so have the room of the longest. */
void tdi_cells_measure(tdi_text *text, const tdi_leaf *leaf);

/* Choose the cells of a text that has been measured. */
void tdi_cells_choose(tdi_text *text, int64_t least_width);

/* Turn a text without values of its own into the cells at `offset` in an arena. Its common value is
 * written to them. */
void tdi_cells_attach(tdi_text *text, tdi_storage *arena, int64_t offset);

tdi_name tdi_cell_at(const tdi_text *text, int64_t element);

/* The value of an element if that lies in its slot, or else nothing. */
tdi_name tdi_cell_slot_value(const tdi_text *text, int64_t element);

/* Check that any element could take a value of this length. */
tdict_status tdi_cell_check_fits(const tdi_text *text, size_t length);

/* Setting a value: a step that changes no value and may fail, and one that cannot. */
tdict_status tdi_cell_reserve(tdi_text *text, int64_t element, size_t length);
void tdi_cell_set(tdi_text *text, int64_t element, tdi_name json);

/* Pass to `put`, piece by piece, the bytes that `target` would have with the values of `leaf`. */
typedef tdict_status tdi_put_fn(void *context, const void *bytes, int64_t size);
tdict_status tdi_cells_stream(const tdi_text *target, const tdi_leaf *leaf, tdi_put_fn *put,
                              void *context);

#endif
