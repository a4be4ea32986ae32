/* Non-tensor values in an arena, as docs/format.md lays them out. */
#ifndef TDI_TEXT_CELLS_H
#define TDI_TEXT_CELLS_H

#include "dict/text.h"

#define TDI_NULL_JSON ((tdi_name){"null", 4})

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
    *cells = (tdi_cells){TDI_MAX(cells->width, other.width), TDI_MAX(cells->longest, other.longest),
                         TDI_MAX(cells->overflow, other.overflow)};
}

/* Of the cells and the overflow area; INT64_MAX if that is too many. */
int64_t tdi_cells_bytes(const tdi_text *text);

/* Count the values of `leaf` towards the room of a text that is to receive them. Elements that no
 * survey covers may later get any value, and so have the room of the longest. */
void tdi_cells_survey(tdi_text *text, const tdi_leaf *leaf);

/* Choose the cells of a text that has been surveyed. */
void tdi_cells_choose(tdi_text *text, int64_t least_width);

/* Turn a text without values of its own into the cells at `offset` in an arena. Its common value is
 * written to them. */
void tdi_cells_settle(tdi_text *text, tdi_storage *arena, int64_t offset);

tdi_name tdi_cell_at(const tdi_text *text, int64_t element);

/* Setting a value: a step that changes no value and may fail, and one that cannot. */
tdict_status tdi_cell_reserve(tdi_text *text, int64_t element, size_t length);
void tdi_cell_set(tdi_text *text, int64_t element, tdi_name json);

/* Hand `put`, piece by piece, the bytes that `planned` would have with the values of `leaf`. */
typedef tdict_status tdi_put_fn(void *context, const void *bytes, int64_t size);
tdict_status tdi_cells_stream(const tdi_text *planned, const tdi_leaf *leaf, tdi_put_fn *put,
                              void *context);

#endif
