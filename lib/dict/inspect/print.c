/* A dict's structure as an indented tree. */
#include "base/utf8.h"
#include "dict/non_tensor/text.h"
#include "dict/view/derive.h"

#include <inttypes.h>
#include <tdict/memory.h>

enum { INDENT = 4, SHOWN_MEMBERS = 3 };

static void print_batch(tdi_buffer *out, const tdi_cursor *at)
{
    tdi_buffer_printf(out, "batch=[");
    for (int d = 0; d < at->map->rank; d++) {
        const tdi_field *name = tdi_cursor_dim_name(at, d);
        tdi_buffer_printf(out, "%s%s%s%" PRId64, d ? ", " : "",
                          name ? TDI_QUOTE(name->name.text, name->name.length) : "",
                          name ? ": " : "", at->map->size[d]);
    }
    tdi_buffer_printf(out, "]");
}

static tdict_status print_data(tdi_buffer *out, const tdi_cursor *at, const tdi_entry *entry)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(at->td, entry, at->map, &leaf));
    if (!tdi_leaf_is_text(&leaf)) {
        tdi_buffer_printf(out, "%s %s\n", tdict_dtype_name(leaf.dtype),
                          TDI_SHOW(tdi_leaf_shape(&leaf)));
    } else if (tdi_text_of(leaf.storage)->per_element && leaf.rank) {
        tdi_buffer_printf(out, "non-tensor %s\n", TDI_SHOW(tdi_leaf_shape(&leaf)));
    } else {
        int64_t origin[TDICT_MAX_RANK] = {0};
        TDI_AUTO_VALUE tdi_text_value value =
            tdi_text_at(tdi_text_of(leaf.storage), tdi_leaf_offset(&leaf, origin));
        tdi_buffer_printf(out, "non-tensor %s\n", TDI_QUOTE(value.json.text, value.json.length));
    }
    return TDICT_OK;
}

static tdict_status print_dict(tdi_buffer *out, const tdict *td, const tdi_map *map, int depth);

static tdict_status print_members(tdi_buffer *out, const tdict *stack, int depth)
{
    size_t count = tdi_child_count(stack),
           shown = count > SHOWN_MEMBERS + 1 ? SHOWN_MEMBERS : count;
    for (size_t i = 0; i < shown; i++) {
        tdi_buffer_printf(out, "%*s%zu: ", depth * INDENT, "", i);
        TDI_TRY(print_dict(out, tdi_child_at(stack, i), NULL, depth));
    }
    if (shown < count)
        tdi_buffer_printf(out, "%*s... and %zu more members\n", depth * INDENT, "", count - shown);
    return TDICT_OK;
}

static void print_state(tdi_buffer *out, const tdict *td)
{
    static const char *const backings[] = {"mixed", "heap", "shm", "file", "pinned"};
    tdict_backing backing = tdict_backing_of(td);
    tdict_device device = {0};
    if (backing == TDICT_DEVICE)
        (void)tdict_device_of(td, &device);
    tdi_buffer_printf(out, " %s%s",
                      backing == TDICT_DEVICE ? tdict_device_name(device)
                                              : backings[backing - TDICT_MIXED],
                      tdict_is_locked(td) ? " locked" : "");
}

static tdict_status print_dict(tdi_buffer *out, const tdict *td, const tdi_map *map, int depth)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    bool stacked = tdi_cursor_is_stack(&at);
    tdi_buffer_printf(out, "%s ", td->parent ? "sub-dict" : stacked ? "lazy stack" : "dict");
    print_batch(out, &at);
    if (stacked)
        tdi_buffer_printf(out, " stack_dim=%d", at.td->stack_dim);
    if (!depth)
        print_state(out, td);
    tdi_buffer_printf(out, "\n");
    if (stacked)
        return print_members(out, at.td, depth + 1);
    TDI_TRY(tdi_load_children(at.td));
    TDI_EACH_ENTRY (entry, at.td->table) {
        tdi_name name = entry->field->name;
        tdi_buffer_printf(out, "%*s%s: ", (depth + 1) * INDENT, "",
                          TDI_QUOTE(name.text, name.length));
        TDI_TRY(entry->field->kind == TDICT_NESTED
                    ? print_dict(out, tdi_child_at(at.td, entry->child), at.pending, depth + 1)
                    : print_data(out, &at, entry));
    }
    return TDICT_OK;
}

tdict_status tdict_to_string(const tdict *td, char **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_BUFFER(text);
    TDI_TRY(print_dict(&text, td, NULL, 0));
    return tdi_buffer_take(&text, out);
}
