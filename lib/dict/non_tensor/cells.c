#include "dict/non_tensor/cells.h"

#include "dict/non_tensor/slots.h"

/* The cell of a value in the overflow area or a slot. No JSON starts with the mark. */
enum { MARK = 1 };
typedef struct link_cell {
    uint64_t mark;
    union {
        uint64_t block;  /* an offset in the overflow area */
        uint64_t length; /* of the value in the slot */
    };
} link_cell;

/* The overflow area is a count of the bytes that its blocks take, and then those. Each names its
 * element, so that a damaged file cannot make many elements of one long value. */
typedef _Atomic uint64_t overflow_head;
typedef struct block {
    uint64_t element, width;
    char text[];
} block;

static int64_t block_bytes(int64_t width)
{
    return (int64_t)sizeof(block) + width;
}

static int64_t add_times(int64_t sum, int64_t count, int64_t each)
{
    int64_t product;
    bool too_many =
        __builtin_mul_overflow(count, each, &product) || __builtin_add_overflow(sum, product, &sum);
    return too_many ? INT64_MAX : sum;
}

int64_t tdi_cells_bytes(const tdi_text *text)
{
    int64_t head = text->cells.overflow ? sizeof(overflow_head) : 0;
    return add_times(add_times(head, 1, text->cells.overflow), tdi_cell_count(text),
                     text->cells.width);
}

static void measure_values(tdi_text *text, int64_t count, int64_t width)
{
    text->cells.longest = TDI_MAX(text->cells.longest, width);
    if (width > TDI_SMALLEST_CELL)
        text->cells.overflow = add_times(text->cells.overflow, count, block_bytes(width));
}

void tdi_cells_measure(tdi_text *text, const tdi_leaf *leaf)
{
    const tdi_text *source = tdi_text_of(leaf->storage);
    tdi_cells room = tdi_text_room_of(source);
    int64_t count = tdi_numel(tdi_leaf_shape(leaf)), at[TDICT_MAX_RANK] = {0};
    bool varies = source->per_element, is_blank = tdi_text_is_blank(source);
    text->measured = add_times(text->measured, !is_blank, count);
    if (is_blank || (varies && !count) || room.longest <= TDI_MAX(room.width, TDI_SMALLEST_CELL)) {
        tdi_cells_widen(&text->cells, room);
        return;
    }
    tdi_cells_widen(&text->cells, (tdi_cells){.width = room.width, .inherited = room.inherited});
    do {
        TDI_AUTO_VALUE tdi_text_value value =
            tdi_text_at(source, varies ? tdi_leaf_offset(leaf, at) : 0);
        measure_values(text, varies ? 1 : count, tdi_width_for(value.json.length));
    } while (varies && tdi_next_coords(at, tdi_leaf_shape(leaf)));
}

void tdi_cells_choose(tdi_text *text, int64_t least_width)
{
    tdi_cells *cells = &text->cells;
    measure_values(text, TDI_MAX(text->count - text->measured, 0), cells->longest);
    text->measured = text->count;
    int64_t least = TDI_MAX(TDI_MAX(cells->width, cells->inherited), least_width);
    int64_t wide = TDI_MAX(least, cells->longest), narrow = TDI_MAX(least, TDI_SMALLEST_CELL);
    int64_t wide_bytes = add_times(0, tdi_cell_count(text), wide);
    if (wide <= narrow || !text->per_element || wide_bytes <= TDI_SMALL_CELLS ||
        wide_bytes / TDI_MOST_WASTE <= add_times(cells->overflow, text->count, narrow))
        *cells = (tdi_cells){.width = wide, .longest = wide};
    else if (cells->overflow)
        *cells = (tdi_cells){.width = narrow,
                             .longest = TDI_MIN(cells->longest, cells->overflow),
                             .overflow = cells->overflow};
    else
        *cells = (tdi_cells){.width = narrow, .longest = narrow};
}

static char *cell_of(const tdi_text *text, int64_t element)
{
    return text->storage.base + (text->per_element ? element * text->cells.width : 0);
}

static overflow_head *overflow_of(const tdi_text *text)
{
    return (overflow_head *)cell_of(text, tdi_cell_count(text));
}

static block *block_at(const tdi_text *text, uint64_t offset)
{
    return (block *)((char *)(overflow_of(text) + 1) + offset);
}

/* Where a value is kept. */
typedef struct location {
    char *text;
    size_t width;
} location;

/* 0 unless the element's value is in its slot. */
static size_t length_in_slot(const tdi_text *text, int64_t element)
{
    const volatile link_cell *link = (link_cell *)cell_of(text, element);
    uint64_t length = text->cells.slots && link->mark == MARK ? link->length : 0;
    return length < (uint64_t)text->cells.longest ? length : 0;
}

tdi_name tdi_cell_slot_value(const tdi_text *text, int64_t element)
{
    return (tdi_name){tdi_slot_of(text, element), length_in_slot(text, element)};
}

/* Nothing in an arena is trusted. A bad link is returned as the value, which no JSON parser
 * accepts. */
static location location_of(const tdi_text *text, int64_t element)
{
    location cell = {cell_of(text, element), (size_t)text->cells.width};
    if (TDI_LIKELY(*cell.text != MARK))
        return cell;
    size_t length = length_in_slot(text, element);
    if (length)
        return (location){tdi_slot_of(text, element), length + 1};
    if (!text->cells.overflow)
        return cell;
    uint64_t offset = ((volatile link_cell *)cell.text)->block,
             size = (uint64_t)text->cells.overflow;
    if (offset % 8 || offset >= size || size - offset <= sizeof(block))
        return cell;
    block *found = block_at(text, offset);
    uint64_t width = ((volatile block *)found)->width;
    bool sound =
        found->element == (uint64_t)element && width && width <= size - offset - sizeof(block);
    return sound ? (location){found->text, width} : cell;
}

tdi_name tdi_cell_at(const tdi_text *text, int64_t element)
{
    location at = location_of(text, element);
    return *at.text ? (tdi_name){at.text, strnlen(at.text, at.width - 1)} : TDI_NULL_JSON;
}

/* Only the old value needs clearing, which leaves the pages of wide cells untouched. */
static void overwrite(location at, tdi_name json)
{
    size_t old_length = strnlen(at.text, at.width - 1);
    memcpy(at.text, json.text, json.length);
    memset(at.text + json.length, 0, TDI_MAX(old_length, json.length) - json.length + 1);
}

static void link_to(tdi_text *text, int64_t element, link_cell link)
{
    char *cell = cell_of(text, element);
    *(link_cell *)cell = link;
    memset(cell + sizeof link, 0, (size_t)text->cells.width - sizeof link);
}

static size_t pages_for(size_t length)
{
    return TDI_ROUND_UP(length, TDI_SLOT_ALIGNMENT) / TDI_SLOT_ALIGNMENT;
}

static void set_cell_or_slot(tdi_text *text, int64_t element, tdi_name json)
{
    size_t width = (size_t)text->cells.width, had = length_in_slot(text, element);
    size_t needs = json.length < width ? 0 : json.length;
    if (needs) {
        memcpy(tdi_slot_of(text, element), json.text, needs);
        link_to(text, element, (link_cell){MARK, .length = needs});
    } else {
        char *cell = cell_of(text, element);
        memset(cell, 0, had ? sizeof(link_cell) : 0);
        overwrite((location){cell, width}, json);
    }
    if (pages_for(needs) < pages_for(had))
        tdi_slot_trim(text, element, needs);
}

void tdi_cell_set(tdi_text *text, int64_t element, tdi_name json)
{
    if (text->cells.slots) {
        set_cell_or_slot(text, element, json);
        return;
    }
    location at = location_of(text, element);
    /* Checked again because another process may have written since the room was reserved. */
    if (json.length < at.width && !tdi_same_name(json, tdi_cell_at(text, element)))
        overwrite(at, json);
}

/* Any process may take a block. None is ever given back. */
static bool take_block(tdi_text *text, uint64_t bytes, uint64_t *offset)
{
    uint64_t size = (uint64_t)text->cells.overflow;
    if (!size)
        return false;
    *offset = *overflow_of(text);
    while (*offset % 8 == 0 && *offset <= size && bytes <= size - *offset)
        if (atomic_compare_exchange_weak(overflow_of(text), offset, *offset + bytes))
            return true;
    return false;
}

static tdict_status no_room(size_t length, size_t width)
{
    return tdi_fail(TDICT_E_NO_SPACE,
                    "a value of %zu bytes does not fit the %zu that a shared or mapped "
                    "non-tensor entry has; make the dict with a larger non_tensor_bytes",
                    length, width - 1);
}

tdict_status tdi_cell_check_fits(const tdi_text *text, size_t length)
{
    size_t width = (size_t)(text->cells.slots ? text->cells.longest : text->cells.width);
    return length < width ? TDICT_OK : no_room(length, width);
}

tdict_status tdi_cell_reserve(tdi_text *text, int64_t element, size_t length)
{
    if (text->cells.slots) {
        TDI_TRY(tdi_cell_check_fits(text, length));
        size_t has = TDI_MAX((size_t)text->cells.width - 1, length_in_slot(text, element));
        return length <= has ? TDICT_OK : tdi_slot_reserve(text, element, length);
    }
    location old = location_of(text, element);
    if (length < old.width)
        return TDICT_OK;
    int64_t width = tdi_width_for(length);
    uint64_t offset;
    if (!take_block(text, (uint64_t)block_bytes(width), &offset))
        return no_room(length, old.width);
    block *fresh = block_at(text, offset);
    *fresh = (block){(uint64_t)element, (uint64_t)width};
    overwrite((location){fresh->text, (size_t)width},
              (tdi_name){old.text, strnlen(old.text, old.width - 1)});
    link_to(text, element, (link_cell){MARK, .block = offset});
    return TDICT_OK;
}

void tdi_cells_attach(tdi_text *text, tdi_storage *arena, int64_t offset)
{
    tdi_string *common = TDI_TAKE(text->common);
    text->arena = tdi_storage_retain(arena);
    text->storage.base = arena->base + offset;
    text->storage.backing = arena->backing;
    text->storage.read_only = arena->read_only;
    text->storage.shares_writes = arena->shares_writes;
    for (int64_t i = 0; common && i < tdi_cell_count(text); i++)
        tdi_cell_set(text, i, (tdi_name){common->text, common->length});
    tdi_string_release(common);
}

/* Append a cell to `cells`, and to `overflow` the block that it may need. */
static tdict_status append_cell(const tdi_text *target, int64_t element, tdi_name json,
                                tdi_buffer *cells, tdi_buffer *overflow)
{
    char *cell = tdi_buffer_extend(cells, (size_t)target->cells.width);
    int64_t width = tdi_width_for(json.length);
    if (!cell || tdi_same_name(json, TDI_NULL_JSON))
        return tdi_buffer_status(cells);
    if (width <= target->cells.width)
        return memcpy(cell, json.text, json.length), TDICT_OK;
    if (block_bytes(width) > target->cells.overflow - (int64_t)overflow->size)
        return tdi_fail(TDICT_E_STATE, "a non-tensor value grew while it was being saved");
    *(link_cell *)cell = (link_cell){MARK, .block = overflow->size};
    tdi_buffer_append(overflow, &(block){(uint64_t)element, (uint64_t)width}, sizeof(block));
    tdi_buffer_append(overflow, json.text, json.length);
    tdi_buffer_extend(overflow, (size_t)width - json.length);
    return tdi_buffer_status(overflow);
}

tdict_status tdi_cells_stream(const tdi_text *target, const tdi_leaf *leaf, tdi_put_fn *put,
                              void *context)
{
    const tdi_text *source = tdi_text_of(leaf->storage);
    TDI_BUFFER(cells);
    TDI_BUFFER(overflow);
    int64_t count = tdi_cell_count(target), at[TDICT_MAX_RANK] = {0};
    for (int64_t i = 0; i < count; i++, tdi_next_coords(at, tdi_leaf_shape(leaf))) {
        TDI_AUTO_VALUE tdi_text_value value = {.json = TDI_NULL_JSON};
        if (target->count || !source->per_element)
            value = tdi_text_at(source, target->count ? tdi_leaf_offset(leaf, at) : 0);
        TDI_TRY(append_cell(target, i, value.json, &cells, &overflow));
        if (cells.size >= TDI_SMALL_CELLS || i == count - 1) {
            TDI_TRY(put(context, cells.data, (int64_t)cells.size));
            cells.size = 0;
        }
    }
    if (!target->cells.overflow)
        return TDICT_OK;
    TDI_TRY(put(context, &(uint64_t){overflow.size}, sizeof(overflow_head)));
    tdi_buffer_extend(&overflow, (size_t)target->cells.overflow - overflow.size);
    TDI_TRY(tdi_buffer_status(&overflow));
    return put(context, overflow.data, target->cells.overflow);
}
