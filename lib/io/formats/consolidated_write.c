/* Writing tensordict's consolidated file: the leaves' data, a JSON tree, and its length. */
#include "dict/core/attributes.h"
#include "dict/non_tensor/text.h"
#include "io/formats/consolidated.h"
#include "io/formats/formats.h"
#include "io/formats/memmap_dir.h"

#include <inttypes.h>

enum { PADDED_TO = 8 };

typedef struct printing {
    const tdi_entry_list *all;
    int64_t data_bytes;
    tdi_buffer *out;
} printing;

/* Each leaf's padding also aligns the next, as PyTorch needs for complex128. */
static int64_t lay_out(const tdi_entry_list *all)
{
    int64_t size = 0;
    TDI_EACH_LEAF(leaf, all)
    {
        leaf->offset = TDI_ROUND_UP(size, tdi_item_size(tdi_item_dtype(leaf)));
        size = leaf->offset + TDI_ROUND_UP(leaf->bytes, PADDED_TO);
    }
    return size;
}

static int64_t padded_end(const printing *self, const tdi_item *leaf)
{
    while (++leaf != self->all->end)
        if (leaf->kind == TDI_LEAF_ITEM)
            return leaf->offset;
    return self->data_bytes;
}

static void print_key(tdi_buffer *out, tdi_name key)
{
    tdi_buffer_append(out, ",", out->size && out->data[out->size - 1] != '{');
    tdi_json_print_string(key, out);
    tdi_buffer_printf(out, ":");
}

static void begin_stack(tdi_buffer *out, const char *class_name, int dim, const tdi_field *name)
{
    tdi_buffer_printf(out, "{\"cls\":\"%s\",\"cls_metadata\":{\"stack_dim\":%d,\"stack_dim_name\":",
                      class_name, dim);
    tdi_print_dim_name(name, out);
    tdi_buffer_printf(out, ",\"is_locked\":false},\"leaves\":{},\"non_tensors\":{");
}

/* Lists nested `rank` deep become stacks of stacks. */
static void print_values(tdi_buffer *out, const tdi_item *item, const tdi_json *list, int dim,
                         int rank)
{
    bool innermost = dim + 1 == rank;
    begin_stack(out, TDI_VALUES_CLASS, 0,
                dim < item->td->map.rank ? tdi_dim_field(item->td, dim) : NULL);
    tdi_buffer_append(out, "}", !innermost);
    for (int64_t i = 0; i < tdi_json_length(list); i++) {
        tdi_buffer_printf(out, "%s\"%" PRId64 "\":%s", i || !innermost ? "," : "", i,
                          innermost ? "[" : "");
        if (innermost) {
            tdi_json_print(tdi_json_at(list, i), out);
            tdi_buffer_printf(out, ",[],null]");
        } else {
            print_values(out, item, tdi_json_at(list, i), dim + 1, rank);
        }
    }
    tdi_buffer_printf(out, "%s}", innermost ? "}" : "");
}

/* Either a child, or else with `as_child` false one of the "non_tensors". */
static tdict_status print_text(const printing *self, const tdi_item *item, bool as_child)
{
    TDI_BUFFER(text);
    bool per_element;
    tdi_dims shape = tdi_item_shape(item);
    TDI_TRY(tdi_item_print_text(item, &text, &per_element));
    bool is_empty = per_element && !tdi_numel(tdi_dims_shape(&shape));
    if (is_empty && tdi_numel(tdi_batch(item->td)))
        return tdi_cannot_hold(item, "values of shape %s", tdi_item_shape_text(item).text);
    if (as_child != (per_element && !is_empty))
        return TDICT_OK;
    print_key(self->out, tdi_item_key(item));
    if (!as_child) {
        tdi_buffer_printf(self->out, "[%s,%s,null]", is_empty ? "null" : text.data,
                          tdi_item_shape_text(item).text);
        return TDICT_OK;
    }
    if (tdi_is_consolidated_field(tdi_item_key(item)))
        return tdi_cannot_hold(item, "values under that key");
    TDI_AUTO_JSON tdi_json *lists = NULL;
    TDI_TRY(tdi_json_parse(text.data, text.size, &lists));
    print_values(self->out, item, lists, 0, shape.rank);
    return TDICT_OK;
}

static tdict_status print_leaves(const printing *self, const tdi_item *dict)
{
    TDI_EACH_INSIDE(item, dict)
    {
        if (item->kind != TDI_LEAF_ITEM)
            continue;
        if (tdi_name_starts_with(tdi_item_key(item), tdi_name_of("<NJT")))
            return tdi_cannot_hold(item, "a leaf under that key");
        int64_t stop = padded_end(self, item);
        print_key(self->out, tdi_item_key(item));
        tdi_buffer_printf(self->out,
                          "[\"" TDI_DTYPE_PREFIX "%s\",%s,%" PRId64 ",%" PRId64 ",%" PRId64 "]",
                          tdict_dtype_name(tdi_item_dtype(item)), tdi_item_shape_text(item).text,
                          item->offset, stop, stop - item->offset - item->bytes);
    }
    return TDICT_OK;
}

static tdict_status begin_dict(const printing *self, const tdi_item *dict)
{
    tdi_buffer *out = self->out;
    const char *class_name = tdict_class_name(dict->td);
    tdi_buffer_printf(out, "{\"cls\":");
    tdi_json_print_string(tdi_name_of(class_name ? class_name : "TensorDict"), out);
    tdi_buffer_printf(out, ",\"cls_metadata\":{\"device\":null,\"names\":");
    tdi_print_dim_names(dict->td, out);
    tdi_buffer_printf(out, ",\"batch_size\":%s,\"is_locked\":false},\"leaves\":{",
                      TDI_SHOW(tdi_batch(dict->td)));
    TDI_TRY(print_leaves(self, dict));
    tdi_buffer_printf(out, "},\"non_tensors\":{");
    TDI_EACH_INSIDE(item, dict)
    TDI_TRY(item->kind == TDI_TEXT_ITEM ? print_text(self, item, false) : TDICT_OK);
    return TDICT_OK;
}

static tdict_status print_node(const printing *self, const tdi_item *node)
{
    if (node->kind == TDI_STACK_ITEM)
        begin_stack(self->out, TDI_STACK_CLASS, node->td->stack_dim, node->td->dim_name);
    else
        TDI_TRY(begin_dict(self, node));
    tdi_buffer_printf(self->out, "}");
    TDI_EACH_INSIDE(item, node)
    {
        if (item->kind == TDI_TEXT_ITEM)
            TDI_TRY(print_text(self, item, true));
        if (item->kind == TDI_TEXT_ITEM || item->kind == TDI_LEAF_ITEM)
            continue;
        if (item->entry && tdi_is_consolidated_field(tdi_item_key(item)))
            return tdi_cannot_hold(item, "a nested dict under that key");
        if (item->entry)
            print_key(self->out, tdi_item_key(item));
        else
            tdi_buffer_printf(self->out, ",\"%" PRId64 "\":", item->position);
        TDI_TRY(print_node(self, item));
    }
    tdi_buffer_printf(self->out, "}");
    return TDICT_OK;
}

static void print_metadata(const tdi_buffer *metadata, tdi_buffer *out)
{
    if (!metadata->size)
        return;
    tdi_buffer_extend(out, -metadata->size % PADDED_TO);
    tdi_buffer_append(out, metadata->data, metadata->size);
    tdi_buffer_append(out, &(uint64_t){metadata->size}, sizeof(uint64_t));
    tdi_buffer_append(out, TDI_METADATA_TAG, TDI_METADATA_TAG_BYTES);
}

tdict_status tdi_consolidated_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    TDI_BUFFER(json);
    TDI_BUFFER(metadata);
    TDI_TRY(tdi_refuse_unbatched(all));
    print_metadata(&all->metadata, &metadata);
    const printing self = {all, lay_out(all), &json};
    TDI_TRY(print_node(&self, all->root));
    TDI_TRY(tdi_json_check_readable(&json));
    int64_t length = (int64_t)json.size;
    TDI_TRY(tdi_file_sink_reserve(file, self.data_bytes + length +
                                            (int64_t)(metadata.size + sizeof length)));
    TDI_EACH_LEAF(leaf, all)
    {
        TDI_TRY(tdi_put_item(&file->sink, leaf));
        TDI_TRY(tdi_put_zeros(&file->sink, padded_end(&self, leaf) - leaf->offset - leaf->bytes));
    }
    TDI_TRY(tdi_put_buffer(&file->sink, &metadata));
    TDI_TRY(tdi_put_buffer(&file->sink, &json));
    return tdi_put(&file->sink, &length, sizeof length);
}
