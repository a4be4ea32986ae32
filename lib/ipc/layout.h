/* A dict as one run of bytes, for sending to another machine. Its *image* is the data of a native
 * file, and its *layout* says what lies where. An arena is its own image. */
#ifndef TDI_IPC_LAYOUT_H
#define TDI_IPC_LAYOUT_H

#include "base/buffer.h"
#include "dict/non_tensor/cells.h"

/* The least room that each non-tensor entry gets. */
typedef struct tdi_text_room {
    tdi_cells cells;
    int64_t per_element;
} tdi_text_room;

static inline void tdi_text_room_widen(tdi_text_room *room, tdi_text_room other)
{
    tdi_cells_widen(&room->cells, other.cells);
    room->per_element |= other.per_element;
}

/* Choose the cells of a text that has been measured, with at least that room. */
static inline void tdi_give_room(tdi_text *text, tdi_text_room room)
{
    text->per_element = text->per_element || room.per_element;
    tdi_cells_choose(text, TDI_SMALLEST_CELL);
    tdi_cells_widen(&text->cells, room.cells);
    tdi_cells_choose(text, TDI_SMALLEST_CELL);
}

/* Adjacent leaves of one dtype in an image, with their padding. */
typedef struct tdi_stretch {
    int64_t offset, bytes;
    tdict_dtype dtype;
} tdi_stretch;

/* One thread at a time may use it. */
typedef struct tdi_layout {
    size_t refs;
    uint64_t fingerprint; /* never 0 */
    int64_t bytes;        /* of an image: a multiple of TDI_ALIGNMENT */
    tdi_text_room room;   /* the most that any entry has; zero if there is none */
    tdi_buffer structure; /* for tdi_layout_decode() */
    tdi_buffer stretches;
    tdict *td; /* over `window`, which is moved from image to image */
    tdi_storage *window;
} tdi_layout;

/* Where a dict is its own image. */
typedef struct tdi_span {
    char *image; /* NULL if it is not */
    tdi_storage *storage;
} tdi_span;

TDI_SHARED tdict_status tdi_layout_new(const tdict *td, tdi_text_room room, tdi_layout **out);
TDI_SHARED tdict_status tdi_layout_decode(const void *structure, size_t size, tdi_layout **out);
TDI_SHARED void tdi_layout_release(tdi_layout *layout);

static inline tdi_layout *tdi_layout_retain(tdi_layout *layout)
{
    layout->refs++;
    return layout;
}

static inline void tdi_layout_release_at(tdi_layout **layout)
{
    tdi_layout_release(*layout);
}

#define TDI_AUTO_LAYOUT TDI_CLEANUP(tdi_layout_release_at)

/* Whether tdi_layout_new() would give this layout again. It takes a few nanoseconds a leaf. */
TDI_SHARED bool tdi_layout_is_of(tdi_layout *layout, const tdict *td, tdi_text_room room,
                                 tdi_span *span);

/* Name the first difference in keys, dtypes or shapes. The layout is that of `owner`: "rank 0". */
TDI_SHARED tdict_status tdi_layout_check(const tdi_layout *layout, const char *owner,
                                         const tdict *td);

/* Add the key of the first leaf of `dtype` to the last error. */
TDI_SHARED void tdi_layout_add_key_to_error(const tdi_layout *layout, tdict_dtype dtype);

/* A dict over `image`, borrowed until the layout is next used. */
TDI_SHARED const tdict *tdi_layout_over(tdi_layout *layout, char *image);

enum { TDI_WITHOUT_TEXT = 1, TDI_DRY_RUN = 2 };

/* Write the image of a dict that matches. */
TDI_SHARED tdict_status tdi_layout_pack(tdi_layout *layout, char *image, const tdict *td,
                                        unsigned how);

/* Write images that lie side by side to dicts that match: to all of them, or to none. TDI_DRY_RUN
 * only checks, and ignores non-tensor values. */
TDI_SHARED tdict_status tdi_layout_unpack(tdi_layout *layout, char *images, tdict *const *dicts,
                                          size_t count, unsigned how);

/* Call this once an image has been written over a span. */
TDI_SHARED void tdi_span_written(const tdi_span *span, int64_t bytes);

#endif
