/* tensordict's consolidated file: the leaves' data, a JSON tree, and the length of that JSON. */
#include "dict/core/attributes.h"
#include "dict/non_tensor/text.h"
#include "io/formats/consolidated.h"
#include "io/formats/formats.h"
#include "io/non_tensor.h"
#include "io/stored.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct node {
    tdi_reader *reader;
    int64_t data_bytes;
    int64_t *unclaimed; /* data bytes that no leaf has used yet; shared by all nodes */
    const tdi_json *json;
    int level;
    const tdict *wanted;
    tdict *td;
} node;

static tdi_name find_json(tdi_name file)
{
    uint64_t length = 0;
    if (file.length > sizeof length)
        memcpy(&length, file.text + file.length - sizeof length, sizeof length);
    if (!length || length > file.length - sizeof length)
        return (tdi_name){"", 0};
    return (tdi_name){file.text + file.length - sizeof length - length, length};
}

bool tdi_is_consolidated(tdi_name bytes)
{
    return tdi_json_may_be_object(find_json(bytes));
}

static bool has_class(const tdi_json *json, const char *name)
{
    const char *own = tdi_json_word(tdi_json_get(json, "cls"));
    return own && strcmp(own, name) == 0;
}

static const tdi_json *about(const tdi_json *json, const char *key)
{
    return tdi_json_get(tdi_json_get(json, "cls_metadata"), key);
}

static tdi_json *numbered(const tdi_json *object, int64_t position)
{
    char name[24];
    snprintf(name, sizeof name, "%" PRId64, position);
    return tdi_json_get(object, name);
}

/* From [dtype, shape, start, stop, padding]. */
static tdict_status find_leaf(const node *self, const tdi_json *entry, tdi_leaf *leaf,
                              tdi_storage **held)
{
    int64_t start, stop, padding;
    if (tdi_json_length(entry) < 5 || !tdi_json_integer(tdi_json_at(entry, 2), &start) ||
        !tdi_json_integer(tdi_json_at(entry, 3), &stop) ||
        !tdi_json_integer(tdi_json_at(entry, 4), &padding))
        return tdi_damaged("it is not described as [dtype, shape, start, stop, padding]");
    if (start < 0 || stop < start || stop > self->data_bytes || padding < 0 ||
        padding > stop - start)
        return tdi_damaged("bytes %" PRId64 " to %" PRId64 " are not among the %" PRId64 " of data",
                           start, stop, self->data_bytes);
    /* Leaves that shared their data could make a copy of a small file as large as they liked. */
    if ((*self->unclaimed -= stop - padding - start) < 0)
        return tdi_damaged("the leaves overlap");
    TDI_TRY(tdi_read_torch_leaf(tdi_json_at(entry, 0), tdi_json_at(entry, 1), leaf));
    tdi_stored stored = tdi_plainly_stored(self->reader->file, start, stop - padding - start);
    return tdi_stored_leaf(self->reader, &stored, leaf, held);
}

static tdict_status read_leaf(void *context, tdi_name key, tdi_json *entry)
{
    const node *self = context;
    if (tdi_name_starts_with(key, tdi_name_of(TDI_JAGGED)) ||
        !tdi_is_wanted(self->wanted, key, NULL))
        return TDICT_OK;
    TDI_AUTO_STORAGE tdi_storage *held = NULL;
    tdi_leaf leaf;
    TDI_TRY(tdi_in_name(find_leaf(self, entry, &leaf, &held), key));
    return tdi_in_name(tdi_add_unmarked(self->reader, self->td, key, &leaf), key);
}

/* A jagged tensor: its pieces joined along one dim, and where each starts. */
enum { VALUES, OFFSETS, LENGTHS, JAGGED_PARTS };

typedef struct jagged {
    tdi_leaf part[JAGGED_PARTS];
    tdi_storage *held[JAGGED_PARTS];
    int64_t dim;
} jagged;

static void release_jagged(jagged *self)
{
    for (int i = 0; i < JAGGED_PARTS; i++)
        tdi_storage_drop(self->held[i], 1);
}

static tdict_status jagged_piece(void *context, int64_t position, tdi_leaf *piece)
{
    const jagged *self = context;
    int64_t start, end, length, whole = self->part[VALUES].size[self->dim];
    TDI_TRY(tdi_leaf_integer(&self->part[OFFSETS], position, &start));
    TDI_TRY(tdi_leaf_integer(&self->part[OFFSETS], position + 1, &end));
    length = (int64_t)((uint64_t)end - (uint64_t)start);
    if (self->held[LENGTHS])
        TDI_TRY(tdi_leaf_integer(&self->part[LENGTHS], position, &length));
    if (start < 0 || start > whole || length < 0 || length > whole - start)
        return tdi_damaged("the piece is not among the jagged tensor's %" PRId64 " values", whole);
    *piece = self->part[VALUES];
    tdi_leaf_narrow(piece, (int)self->dim, start, length);
    return TDICT_OK;
}

static tdict_status add_jagged(node *self, tdi_name key)
{
    static const char *const prefixes[] = {TDI_JAGGED "VALUES>", TDI_JAGGED "OFFSETS>",
                                           TDI_JAGGED "LENGTHS>"};
    TDI_CLEANUP(release_jagged) jagged parts = {.dim = 1};
    for (int i = 0; i < JAGGED_PARTS; i++) {
        TDI_BUFFER(name);
        tdi_buffer_printf(&name, "%s%s", prefixes[i], key.text);
        TDI_TRY(tdi_buffer_status(&name));
        const tdi_json *entry = tdi_json_get(tdi_json_get(self->json, "leaves"), name.data);
        if (entry || i != LENGTHS)
            TDI_TRY(find_leaf(self, entry, &parts.part[i], &parts.held[i]));
        if (tdi_json_length(entry) > 5 && tdi_json_at(entry, 5))
            tdi_json_integer(tdi_json_at(entry, 5), &parts.dim);
    }
    if (parts.dim < 1 || parts.dim-- > parts.part[VALUES].rank || parts.part[OFFSETS].rank != 1 ||
        !parts.part[OFFSETS].size[0])
        return tdi_damaged("the parts of the jagged tensor do not fit together");
    return tdi_add_ragged(self->reader, &self->td, key, parts.part[OFFSETS].size[0] - 1,
                          jagged_piece, &parts);
}

/* A jagged tensor is read when its values are met. Any other part is skipped, unless the values are
 * missing, which is an error. */
static tdict_status read_jagged(void *context, tdi_name key, tdi_json *entry)
{
    (void)entry;
    node *self = context;
    const char *end = memchr(key.text, '>', key.length);
    if (!tdi_name_starts_with(key, tdi_name_of(TDI_JAGGED)))
        return TDICT_OK;
    tdi_name own = end ? (tdi_name){end + 1, key.length - (size_t)(end + 1 - key.text)} : key;
    TDI_BUFFER(values);
    tdi_buffer_printf(&values, TDI_JAGGED "VALUES>%s", own.text);
    TDI_TRY(tdi_buffer_status(&values));
    if (strcmp(key.text, values.data) != 0 &&
        tdi_json_has(tdi_json_get(self->json, "leaves"), values.data))
        return TDICT_OK;
    tdict_status status = add_jagged(self, own);
    return tdi_may_ignore_failure(status, self->wanted, own) ? TDICT_OK : tdi_in_name(status, own);
}

/* From [value, batch size, device]. That batch size may be longer than the dict's. */
static tdict_status add_value(const node *self, tdi_name key, const tdi_json *entry)
{
    tdi_dims own;
    if (tdi_json_length(entry) < 2)
        return tdi_damaged("it is not described as [value, batch size, device]");
    TDI_TRY(tdi_read_shape(tdi_json_at(entry, 1), "batch_size", &own));
    tdict_shape shape = tdi_dims_shape(&own);
    if (!tdi_starts_with(shape, tdi_batch(self->td)))
        shape = tdi_batch(self->td);
    TDI_AUTO_STORAGE tdi_storage *text = NULL;
    TDI_TRY(tdi_text_from_json(tdi_json_at(entry, 0), shape, false, &text));
    return tdi_add_text(self->reader, self->td, key, text, shape);
}

static tdict_status read_value(void *context, tdi_name key, tdi_json *entry)
{
    const node *self = context;
    return tdi_is_wanted(self->wanted, key, NULL) ? tdi_in_name(add_value(self, key, entry), key)
                                                  : TDICT_OK;
}

/* The value at `coords` in a stack of non-tensor values, whose members may be stacks too. */
static tdict_status find_value(const tdi_json *stack, tdi_dims coords, tdi_json **out)
{
    int64_t dim;
    if (!has_class(stack, TDI_VALUES_CLASS) || !tdi_json_integer(about(stack, "stack_dim"), &dim) ||
        dim < 0 || dim >= coords.rank)
        return tdi_damaged("the stack of values does not have the batch size");
    int64_t position = coords.size[dim];
    const tdi_json *value = numbered(tdi_json_get(stack, "non_tensors"), position);
    if (tdi_json_length(value) > 0)
        return *out = tdi_json_at(value, 0), TDICT_OK;
    coords.rank--;
    memmove(coords.size + dim, coords.size + dim + 1,
            (size_t)(coords.rank - dim) * sizeof(int64_t));
    return find_value(numbered(stack, position), coords, out);
}

static int64_t count_members(const tdi_json *stack)
{
    int64_t count = 0;
    while (numbered(stack, count) || numbered(tdi_json_get(stack, "non_tensors"), count))
        count++;
    return count;
}

/* The shape of a stack of non-tensor values, judged by its first members. */
static tdict_status shape_of_values(const tdi_json *stack, tdi_dims *shape)
{
    const tdi_json *value = numbered(tdi_json_get(stack, "non_tensors"), 0);
    int64_t dim;
    if (!has_class(stack, TDI_VALUES_CLASS))
        return tdi_damaged("the stack of values has no first member");
    TDI_TRY(tdi_json_length(value) > 1 ? tdi_read_shape(tdi_json_at(value, 1), "batch_size", shape)
                                       : shape_of_values(numbered(stack, 0), shape));
    TDI_TRY(tdi_rank_check(shape->rank + 1));
    if (!tdi_json_integer(about(stack, "stack_dim"), &dim) || dim < 0 || dim > shape->rank)
        return tdi_damaged("\"stack_dim\" is missing or is not a dim");
    memmove(shape->size + dim + 1, shape->size + dim,
            (size_t)(shape->rank++ - dim) * sizeof(int64_t));
    shape->size[dim] = count_members(stack);
    return tdi_shape_check(tdi_dims_shape(shape), 1);
}

static tdict_status read_values(const node *self, tdi_name key, const tdi_json *stack)
{
    tdi_dims shape;
    TDI_TRY(shape_of_values(stack, &shape));
    tdi_dims coords = {.rank = shape.rank};
    int64_t count = tdi_numel(tdi_dims_shape(&shape)), budget = self->reader->budget / 8;
    TDI_BUFFER(json);
    TDI_AUTO_STORAGE tdi_storage *text = NULL;
    TDI_TRY(tdi_text_new(TDI_NO_JSON, count, &text));
    tdi_text_of(text)->per_element = true;
    /* One value may stand for many, so the size of the JSON is no bound. */
    TDI_TRY(tdi_reader_charge(self->reader, count, 64));
    for (int64_t i = 0; i < count; i++, tdi_next_coords(coords.size, tdi_dims_shape(&shape))) {
        tdi_json *value;
        TDI_TRY(find_value(stack, coords, &value));
        TDI_TRY(tdi_text_put_json(tdi_text_of(text), i, value, &json));
        if ((budget -= (int64_t)json.size) < 0)
            return tdi_too_much_structure();
    }
    return tdi_add_text(self->reader, self->td, key, text, tdi_dims_shape(&shape));
}

static tdict_status read_node(const node *outer, const tdi_json *json, tdict **out);

static tdict_status read_child(void *context, tdi_name key, tdi_json *json)
{
    const node *self = context;
    if (tdi_is_consolidated_field(key) && !(tdi_name_is(key, "size") && tdi_json_is_object(json)))
        return TDICT_OK;
    node inner = *self;
    if (!tdi_is_wanted(self->wanted, key, &inner.wanted))
        return TDICT_OK;
    if (has_class(json, TDI_VALUES_CLASS))
        return tdi_in_name(read_values(self, key, json), key);
    TDI_AUTO_DICT tdict *child = NULL;
    TDI_TRY(tdi_in_name(read_node(&inner, json, &child), key));
    return tdi_in_name(tdi_add_child(self->td, key, child), key);
}

static tdict_status read_stack(const node *self, tdict **out)
{
    TDI_AUTO_LIST tdict_list *members = NULL;
    int64_t count = count_members(self->json);
    if (tdi_json_member_count(self->json) - count > TDI_FIELDS + tdi_json_has(self->json, "size"))
        return tdi_damaged("the lazy stack lacks member %" PRId64, count);
    TDI_TRY(tdi_list_new((size_t)count, &members));
    for (int64_t i = 0; i < count; i++)
        TDI_TRY(tdi_in_member(read_node(self, numbered(self->json, i), &members->items[i]), i));
    return tdi_read_stack(TDI_TAKE(members), about(self->json, "stack_dim"),
                          about(self->json, "stack_dim_name"), out);
}

static tdict_status read_entries(node *self)
{
    const tdi_json *leaves = tdi_json_get(self->json, "leaves");
    const tdi_json *values = tdi_json_get(self->json, "non_tensors");
    if (!tdi_json_is_object(leaves) || !tdi_json_is_object(values))
        return tdi_damaged("\"leaves\" or \"non_tensors\" is missing or is not an object");
    TDI_TRY(tdi_read_dict(about(self->json, "batch_size"), "batch_size", about(self->json, "names"),
                          &self->td));
    TDI_TRY(tdi_json_each_member(leaves, read_leaf, self));
    TDI_TRY(tdi_json_each_member(values, read_value, self));
    TDI_TRY(tdi_json_each_member(self->json, read_child, self));
    return tdi_json_each_member(leaves, read_jagged, self);
}

/* A tensorclass around a lazy stack has its own name, and the stack's description. */
static tdict_status read_node(const node *outer, const tdi_json *json, tdict **out)
{
    node self = *outer;
    self.json = json;
    self.td = NULL;
    TDI_TRY(tdi_level_check(++self.level));
    bool is_stack = has_class(json, TDI_STACK_CLASS) || about(json, "stack_dim");
    tdict_status status = is_stack ? read_stack(&self, &self.td) : read_entries(&self);
    *out = self.td;
    return status ? status : tdi_read_class(*out, tdi_json_get(json, "cls"));
}

/* A last leaf may end as metadata does, so only bytes that no leaf claims will do. */
static tdi_name find_metadata(const char *end, int64_t unclaimed)
{
    uint64_t length;
    int64_t room = unclaimed - TDI_METADATA_TAG_BYTES - (int64_t)sizeof length;
    if (room < 0 ||
        memcmp(end - TDI_METADATA_TAG_BYTES, TDI_METADATA_TAG, TDI_METADATA_TAG_BYTES) != 0)
        return (tdi_name){"", 0};
    end -= TDI_METADATA_TAG_BYTES + sizeof length;
    memcpy(&length, end, sizeof length);
    return length <= (uint64_t)TDI_MIN(room, TDI_MAX_JSON_BYTES) ? (tdi_name){end - length, length}
                                                                 : (tdi_name){"", 0};
}

tdict_status tdi_consolidated_read(tdi_reader *reader, tdict **out)
{
    tdi_name text = find_json((tdi_name){reader->file->base, (size_t)reader->file->size});
    TDI_AUTO_JSON tdi_json *json = NULL;
    TDI_AUTO_DICT tdict *wanted = NULL;
    TDI_TRY(tdi_json_parse_within(text.text, text.length, &reader->budget, &json));
    TDI_TRY(tdi_wanted_keys(reader, &wanted));
    int64_t data_bytes = text.text - reader->file->base, unclaimed = data_bytes;
    TDI_TRY(read_node(&(node){reader, data_bytes, &unclaimed, .level = -1, .wanted = wanted}, json,
                      out));
    TDI_TRY(tdi_check_any_batched(reader));
    return tdi_attach_metadata(*out, find_metadata(text.text, unclaimed));
}
