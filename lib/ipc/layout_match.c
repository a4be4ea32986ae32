/* Comparing a dict with a layout: a quick test for equality, and a slow one that names the
 * difference. */
#include "dict/view/derive.h"
#include "ipc/layout.h"
#include "storage/forward.h"

typedef struct matching {
    tdi_text_room room;
    bool scattered;       /* the dict is not its own image */
    tdi_storage *storage; /* of the first bytes met */
    int64_t shift;        /* from offsets in the image to offsets in that */
    size_t next_padding;
} matching;

/* A gap between the leaves of a view may be other rows, which a message must not overwrite. Even
 * real padding is too short if the leaf does not start at a multiple of TDI_ALIGNMENT. */
static bool is_padding(matching *self, int64_t offset)
{
    const tdi_padding *known = self->storage->padding;
    while (known && self->next_padding < known->count && known->starts[self->next_padding] < offset)
        self->next_padding++;
    return known && self->next_padding < known->count &&
           known->starts[self->next_padding] == offset;
}

static void expect_at(matching *self, tdi_storage *storage, int64_t shift)
{
    if (!self->storage) {
        self->storage = storage;
        self->shift = shift;
    }
    self->scattered |= !storage || storage != self->storage || shift != self->shift;
}

static void place_leaf(matching *self, const tdi_entry *mine, const tdi_entry *entry,
                       int64_t first_row, int64_t rows)
{
    int64_t bytes = rows * entry->field->row_bytes;
    int64_t offset = entry->offset + first_row * entry->field->row_bytes;
    if (!bytes || self->scattered)
        return;
    bool lies_there = !entry->strides && !tdi_has_forwards(entry->storage);
    expect_at(self, lies_there ? entry->storage : NULL, offset - mine->offset);
    if (!self->scattered && bytes % TDI_ALIGNMENT)
        self->scattered = offset % TDI_ALIGNMENT || !is_padding(self, offset + bytes);
}

static bool same_cells(const tdi_text *a, const tdi_text *b)
{
    return a->per_element == b->per_element && memcmp(&a->cells, &b->cells, sizeof a->cells) == 0;
}

static bool same_text(matching *self, const tdi_entry *mine, const tdi_cursor *at,
                      const tdi_entry *entry)
{
    const tdi_text *expected = tdi_text_of(mine->storage), *text = tdi_text_of(entry->storage);
    bool as_it_lies = text->arena && !entry->strides && text->count == expected->count &&
                      same_cells(text, expected);
    if (as_it_lies)
        expect_at(self, text->arena, text->storage.base - text->arena->base - expected->offset);
    self->scattered |= !as_it_lies;
    tdi_leaf leaf;
    if (tdi_leaf_of_entry(at->td, entry, at->map, &leaf))
        return false;
    tdi_text needed = {.count = expected->count, .per_element = text->per_element};
    tdi_cells_measure(&needed, &leaf);
    tdi_give_room(&needed, self->room);
    return same_cells(&needed, expected);
}

static bool same_name(const tdi_field *a, const tdi_field *b)
{
    return a == b || (a && b && a->hash == b->hash && tdi_same_name(a->name, b->name));
}

/* The layout takes over the fields of a dict that it is used with, so that next time comparing
 * addresses is enough. */
static bool same_field(tdi_entry *mine, tdi_field *field)
{
    if (TDI_LIKELY(mine->field == field))
        return true;
    if (!same_name(mine->field, field) || mine->field->kind != field->kind ||
        !tdi_rows_are_alike(mine->field, field))
        return false;
    if (tdi_ref_is_sole(&mine->field->refs)) {
        tdi_field_release(mine->field);
        mine->field = tdi_field_retain(field);
    }
    return true;
}

static bool same_dict(matching *self, const tdict *model, const tdict *td, const tdi_map *map);

static bool same_entries(matching *self, const tdict *model, const tdi_cursor *at)
{
    const tdi_table *table = at->td->table;
    tdi_entry *mine = model->table->entries;
    int64_t first_row = 0, rows = 0;
    bool in_rows = tdi_row_span(table, at->map, &first_row, &rows);
    if (table->live != model->table->live)
        return false;
    TDI_EACH_ENTRY (entry, table) {
        if (!same_field(mine, entry->field))
            return false;
        if (entry->field->kind == TDICT_NESTED) {
            if (!same_dict(self, tdi_children_to_read(model)->items[mine->child],
                           tdi_child_at(at->td, entry->child), at->pending))
                return false;
        } else if (entry->field->kind == TDICT_LEAF) {
            place_leaf(self, mine, entry, first_row, rows);
        } else if (!same_text(self, mine, at, entry)) {
            return false;
        }
        mine++;
    }
    self->scattered |= !in_rows;
    return true;
}

static bool same_dict(matching *self, const tdict *model, const tdict *td, const tdi_map *map)
{
    TDI_CURSOR(at);
    if (tdi_cursor_open(&at, td, map) || tdi_load_children(at.td) || model->kind != at.td->kind ||
        !tdi_same_shape(tdi_batch(model), tdi_cursor_batch(&at)))
        return false;
    for (int d = 0; d < at.map->rank; d++)
        if (!same_name(tdi_dim_field(model, d), tdi_cursor_dim_name(&at, d)))
            return false;
    if (!tdi_cursor_is_stack(&at))
        return same_entries(self, model, &at);
    if (model->stack_dim != at.td->stack_dim)
        return false;
    TDI_EACH_CHILD (member, at.td)
        if (!same_dict(self, tdi_child_at(model, member_at), member, NULL))
            return false;
    return true;
}

bool tdi_layout_is_of(tdi_layout *layout, const tdict *td, tdi_text_room room, tdi_span *span)
{
    matching found = {.room = room};
    *span = (tdi_span){0};
    if (!same_dict(&found, layout->td, td, NULL))
        return false;
    tdi_storage *storage = found.storage;
    if (!found.scattered && storage && storage->base && storage->device.type != TDICT_CUDA)
        *span = (tdi_span){storage->base + found.shift, storage};
    return true;
}

static tdict_status check_dict(const char *owner, const tdict *model, const tdi_map *model_map,
                               const tdict *td, const tdi_map *map);

static tdict_status check_leaf(const char *owner, tdict_shape batch, const tdi_field *theirs,
                               const tdi_field *ours)
{
    tdi_dims their_shape, our_shape;
    if (theirs->dtype != ours->dtype)
        return tdi_fail(TDICT_E_DTYPE, "it is %s, where %s has %s", tdict_dtype_name(ours->dtype),
                        owner, tdict_dtype_name(theirs->dtype));
    TDI_TRY(tdi_dims_join(&their_shape, batch, tdi_features(theirs)));
    TDI_TRY(tdi_dims_join(&our_shape, batch, tdi_features(ours)));
    if (!tdi_rows_are_alike(theirs, ours))
        return tdi_fail(TDICT_E_SHAPE, "it has shape %s, where %s has %s",
                        TDI_SHOW(tdi_dims_shape(&our_shape)), owner,
                        TDI_SHOW(tdi_dims_shape(&their_shape)));
    return TDICT_OK;
}

static tdict_status check_entry(const char *owner, const tdi_cursor *model, const tdi_entry *theirs,
                                const tdi_cursor *at)
{
    const tdi_entry *ours =
        tdi_table_match(at->td->table, theirs->field, (size_t)(theirs - model->td->table->entries));
    if (!ours)
        return tdi_fail(TDICT_E_KEY, "it is missing, and %s has it", owner);
    if (ours->field->kind != theirs->field->kind)
        return tdi_fail(TDICT_E_KEY, "it is %s, where %s has %s",
                        tdi_kind_phrase(ours->field->kind), owner,
                        tdi_kind_phrase(theirs->field->kind));
    if (ours->field->kind != TDICT_NESTED)
        return check_leaf(owner, tdi_cursor_batch(at), theirs->field, ours->field);
    return check_dict(owner, tdi_child_at(model->td, theirs->child), model->pending,
                      tdi_child_at(at->td, ours->child), at->pending);
}

static tdict_status check_entries(const char *owner, const tdi_cursor *model, const tdi_cursor *at)
{
    TDI_EACH_ENTRY (theirs, model->td->table)
        TDI_TRY(tdi_in_name(check_entry(owner, model, theirs, at), theirs->field->name));
    if (at->td->table->live == model->td->table->live)
        return TDICT_OK;
    TDI_EACH_ENTRY (ours, at->td->table)
        if (!tdi_table_find_field(model->td->table, ours->field))
            return tdi_in_name(tdi_fail(TDICT_E_KEY, "%s has no such key", owner),
                               ours->field->name);
    return TDICT_OK;
}

/* Cut both sides along a dim on which one of them is stacked. */
static tdict_status check_slices(const char *owner, const tdi_cursor *model, const tdi_cursor *at)
{
    const tdi_cursor *sides[] = {model, at};
    int dim = (tdi_cursor_is_stack(model) ? model : at)->td->stack_dim;
    for (int64_t i = 0; i < at->map->size[dim]; i++) {
        TDI_AUTO_DICT tdict *theirs = NULL;
        TDI_AUTO_DICT tdict *ours = NULL;
        for (int side = 0; side < 2; side++) {
            const tdi_cursor *cursor = sides[side];
            TDI_MAP(whole);
            TDI_MAP(slice);
            TDI_TRY(tdi_map_widen(&whole, cursor->pending ? cursor->pending : &tdi_identity_map,
                                  tdi_batch(cursor->td)));
            tdi_map_fix(&slice, &whole, dim, i);
            TDI_TRY(tdi_derive(cursor->td, &slice, TDI_AS_INDEX, side ? &ours : &theirs));
        }
        TDI_TRY(tdi_in_member(check_dict(owner, theirs, NULL, ours, NULL), i));
    }
    return TDICT_OK;
}

static tdict_status check_dict(const char *owner, const tdict *model, const tdi_map *model_map,
                               const tdict *td, const tdi_map *map)
{
    TDI_CURSOR(theirs);
    TDI_CURSOR(ours);
    TDI_TRY(tdi_cursor_open(&theirs, model, model_map));
    TDI_TRY(tdi_cursor_open(&ours, td, map));
    TDI_TRY(tdi_load_children(theirs.td));
    TDI_TRY(tdi_load_children(ours.td));
    if (!tdi_same_shape(tdi_cursor_batch(&ours), tdi_cursor_batch(&theirs)))
        return tdi_fail(TDICT_E_SHAPE, "the batch size is %s, where %s has %s",
                        TDI_SHOW(tdi_cursor_batch(&ours)), owner,
                        TDI_SHOW(tdi_cursor_batch(&theirs)));
    if (tdi_cursor_is_stack(&theirs) || tdi_cursor_is_stack(&ours))
        return check_slices(owner, &theirs, &ours);
    return check_entries(owner, &theirs, &ours);
}

tdict_status tdi_layout_check(const tdi_layout *layout, const char *owner, const tdict *td)
{
    return check_dict(owner, layout->td, NULL, td, NULL);
}

static tdict_status find_dtype(const tdict *td, tdict_dtype dtype)
{
    const tdict_list *children = tdi_children_to_read(td);
    if (!td->table) {
        for (size_t i = 0; i < children->count; i++)
            TDI_TRY(tdi_in_member(find_dtype(children->items[i], dtype), (int64_t)i));
        return TDICT_OK;
    }
    TDI_EACH_ENTRY (entry, td->table) {
        const tdi_field *field = entry->field;
        if (field->kind == TDICT_NESTED)
            TDI_TRY(tdi_in_name(find_dtype(children->items[entry->child], dtype), field->name));
        else if (field->dtype == dtype)
            return tdi_in_name(TDICT_E_DTYPE, field->name);
    }
    return TDICT_OK;
}

void tdi_layout_add_key_to_error(const tdi_layout *layout, tdict_dtype dtype)
{
    (void)find_dtype(layout->td, dtype);
}
