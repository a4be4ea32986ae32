#include "io/formats/manifest.h"

#include "base/utf8.h"
#include "dict/core/attributes.h"
#include "dict/core/unbatched.h"

#include <inttypes.h>

enum { MANIFEST_VERSION = 1 };

/* Writing */

static void append_escaped(tdi_buffer *out, tdi_name part)
{
    for (size_t i = 0; i < part.length; i++) {
        unsigned char byte = (unsigned char)part.text[i];
        if (byte < ' ' || strchr("%./\\", byte) || (byte == '_' && !i))
            tdi_buffer_printf(out, "%%%02X", byte);
        else
            tdi_buffer_append(out, &byte, 1);
    }
}

static void append_path(tdi_buffer *out, const tdi_item *item, bool escapes)
{
    const tdi_item *parent = item - item->up;
    if (parent->up) {
        append_path(out, parent, escapes);
        tdi_buffer_append(out, ".", 1);
    }
    if (!item->entry)
        tdi_buffer_printf(out, "%" PRId64, item->position);
    else if (escapes)
        append_escaped(out, tdi_item_key(item));
    else
        tdi_buffer_append(out, tdi_item_key(item).text, tdi_item_key(item).length);
}

tdi_name tdi_manifest_name(const tdi_manifest *self, const tdi_item *leaf)
{
    tdi_name name = {self->names.data + leaf->offset + sizeof name.length, 0};
    memcpy(&name.length, self->names.data + leaf->offset, sizeof name.length);
    return name;
}

static tdict_status name_leaves(const tdi_entry_list *all, bool escapes, const char *only_name,
                                tdi_manifest *self)
{
    tdi_buffer_truncate(&self->names, 0);
    TDI_EACH_LEAF(leaf, all)
    {
        leaf->offset = (int64_t)self->names.size;
        tdi_buffer_extend(&self->names, sizeof(size_t));
        if (only_name)
            tdi_buffer_printf(&self->names, "%s", only_name);
        else
            append_path(&self->names, leaf, escapes);
        TDI_TRY(tdi_buffer_status(&self->names));
        size_t length = self->names.size - (size_t)leaf->offset - sizeof length;
        memcpy(self->names.data + leaf->offset, &length, sizeof length);
        if (length > TDICT_MAX_KEY_BYTES)
            return tdi_cannot_hold(leaf, "a key that comes to %zu bytes", length);
    }
    return TDICT_OK;
}

static int by_name(const void *left, const void *right)
{
    return tdi_name_order(*(const tdi_name *)left, *(const tdi_name *)right);
}

static tdict_status check_names(const tdi_entry_list *all, const tdi_manifest *self,
                                bool (*is_usable)(tdi_name), const char *suffix, bool *fine)
{
    TDI_AUTO_FREE tdi_name *names = calloc(all->root->extent, sizeof *names);
    if (!names)
        return tdi_no_memory();
    size_t count = 0;
    TDI_EACH_LEAF(leaf, all)
    names[count++] = tdi_manifest_name(self, leaf);
    if (count > TDICT_MAX_ENTRIES)
        return tdi_cannot_hold(all->root, "%zu leaves", count);
    qsort(names, count, sizeof *names, by_name);
    *fine = true;
    for (size_t i = 0; i < count; i++)
        *fine &= is_usable(names[i]) && !(i && tdi_same_name(names[i - 1], names[i]));
    for (size_t i = 0; suffix && i < count; i++)
        if (tdi_name_ends_with(names[i], suffix)) {
            tdi_name stem = {names[i].text, names[i].length - strlen(suffix)};
            *fine &= !bsearch(&stem, names, count, sizeof *names, by_name);
        }
    return TDICT_OK;
}

static tdict_status print_level(tdi_manifest *self, const tdi_item *level);

static tdict_status print_entry(tdi_manifest *self, const tdi_item *item)
{
    tdi_buffer *out = &self->json;
    tdi_json_print_string(tdi_item_key(item), out);
    if (item->kind == TDI_LEAF_ITEM) {
        tdi_buffer_printf(out, ":{\"tensor\":");
        tdi_json_print_string(tdi_manifest_name(self, item), out);
        tdi_buffer_printf(out, "%s", item->entry->is_unbatched ? ",\"unbatched\":true" : "");
    } else if (item->kind == TDI_TEXT_ITEM) {
        bool per_element;
        tdi_buffer_printf(out, ":{\"non_tensor\":");
        TDI_TRY(tdi_item_print_text(item, out, &per_element));
        tdi_buffer_printf(out, "%s", per_element ? ",\"per_element\":true" : "");
        if (per_element && item->entry->field->rank)
            tdi_buffer_printf(out, ",\"shape\":%s", tdi_item_shape_text(item).text);
        self->extended |= per_element;
    } else {
        tdi_buffer_printf(out, ":{\"td\":");
        TDI_TRY(print_level(self, item));
    }
    tdi_buffer_printf(out, "}");
    return TDICT_OK;
}

static tdict_status print_level(tdi_manifest *self, const tdi_item *level)
{
    tdi_buffer *out = &self->json;
    bool is_stack = level->kind == TDI_STACK_ITEM;
    self->extended |= is_stack;
    if (is_stack) {
        tdi_buffer_printf(out, "{\"stack_dim\":%d,\"stack_dim_name\":", level->td->stack_dim);
        tdi_print_dim_name(level->td->dim_name, out);
    } else {
        tdi_buffer_printf(out, "{\"batch_size\":%s,\"names\":", TDI_SHOW(tdi_batch(level->td)));
        if (tdi_has_dim_names(level->td))
            tdi_print_dim_names(level->td, out);
        else
            tdi_buffer_printf(out, "null");
    }
    const char *class_name = is_stack ? NULL : tdict_class_name(level->td);
    if (class_name) {
        tdi_buffer_printf(out, ",\"class\":");
        tdi_json_print_string(tdi_name_of(class_name), out);
    }
    tdi_buffer_printf(out, "%s", is_stack ? ",\"members\":[" : ",\"keys\":{");
    TDI_EACH_INSIDE(item, level)
    {
        tdi_buffer_append(out, ",", item != level + 1);
        TDI_TRY((is_stack ? print_level : print_entry)(self, item));
    }
    tdi_buffer_printf(out, "%s", is_stack ? "]}" : "}}");
    return TDICT_OK;
}

tdict_status tdi_manifest_make(const tdi_entry_list *all, bool (*is_usable)(tdi_name name),
                               const char *only_name, const char *suffix, tdi_manifest *out)
{
    bool plain = false;
    TDI_TRY(name_leaves(all, false, NULL, out));
    TDI_TRY(check_names(all, out, is_usable, suffix, &plain));
    if (!plain)
        TDI_TRY(name_leaves(all, true, only_name, out));
    plain &= !all->root->td->map.rank && !all->metadata.size && !tdict_class_name(all->root->td);
    for (const tdi_item *item = all->root + 1; item != all->end; item++)
        plain &= item->kind == TDI_LEAF_ITEM && !item->entry->is_unbatched;
    if (plain)
        return TDICT_OK;
    tdi_buffer_printf(&out->json, "{\"version\":%d,\"root\":", MANIFEST_VERSION);
    TDI_TRY(print_level(out, all->root));
    if (all->metadata.size)
        tdi_buffer_printf(&out->json, ",\"metadata\":%s", all->metadata.data);
    tdi_buffer_printf(&out->json, "}");
    return tdi_json_check_readable(&out->json);
}

void tdi_manifest_free(tdi_manifest *self)
{
    tdi_buffer_free(&self->names);
    tdi_buffer_free(&self->json);
}

/* Reading */

typedef struct building {
    tdi_reader *reader;
    const tdict *flat;
    bool *used; /* for each of its entries */
    tdict *td;
    int level;
    const tdict *wanted;
    tdi_fetch_fn *fetch; /* may be NULL */
    void *context;
} building;

static tdict_status build_level(const building *outer, const tdi_json *level, tdict **out);

static tdict_status place_tensor(const building *self, tdi_name key, const tdi_json *described)
{
    const tdi_json *name = tdi_json_get(described, "tensor");
    TDI_BUFFER(text);
    if (!tdi_json_word(name))
        return tdi_damaged("the entry is of no known kind");
    tdi_json_append_string(name, &text);
    TDI_TRY(tdi_buffer_status(&text));
    tdi_name array = {text.data, text.size};
    TDI_AUTO_DICT tdict *fetched = NULL;
    if (self->fetch) {
        TDI_TRY(tdict_new(TDICT_NO_DIMS, &fetched));
        TDI_TRY(self->fetch(self->context, array, fetched, key));
    }
    const tdict *flat = fetched ? fetched : self->flat;
    const tdi_entry *entry = tdi_table_find(flat->table, fetched ? key : array);
    if (!entry && fetched) /* a pickle that is skipped */
        return TDICT_OK;
    if (!entry || (!fetched && self->used[entry - flat->table->entries]))
        return tdi_damaged("the array %s %s", TDI_QUOTE(text.data, text.size),
                           entry ? "has two keys"
                           : self->reader->opts.key_count
                               ? "is not in the file, or its dtype is not supported"
                               : "is not in the file");
    if (!fetched)
        self->used[entry - flat->table->entries] = true;
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(flat, entry, &flat->map, &leaf));
    if (tdi_json_is_true(tdi_json_get(described, "unbatched")))
        tdi_mark_unbatched(&leaf);
    return tdi_add_leaf(self->td, key, &leaf);
}

static tdict_status build_entry(void *context, tdi_name key, tdi_json *entry)
{
    const building *self = context;
    building inner = *self;
    if (!tdi_is_wanted(self->wanted, key, &inner.wanted))
        return TDICT_OK;
    TDI_AUTO_DICT tdict *child = NULL;
    tdict_status status;
    if (tdi_json_has(entry, "non_tensor"))
        status = tdi_add_json(self->reader, self->td, key, tdi_json_get(entry, "non_tensor"),
                              tdi_json_is_true(tdi_json_get(entry, "per_element")),
                              tdi_json_get(entry, "shape"));
    else if (!tdi_json_has(entry, "td"))
        status = place_tensor(self, key, entry);
    else if (!(status = build_level(&inner, tdi_json_get(entry, "td"), &child)))
        status = tdi_add_child(self->td, key, child);
    return tdi_in_name(status, key);
}

static tdict_status build_level(const building *outer, const tdi_json *level, tdict **out)
{
    building self = *outer;
    TDI_TRY(tdi_level_check(++self.level));
    const tdi_json *members = tdi_json_get(level, "members"), *keys = tdi_json_get(level, "keys");
    if (tdi_json_length(members) >= 0) {
        TDI_AUTO_LIST tdict_list *list = NULL;
        TDI_TRY(tdi_list_new((size_t)tdi_json_length(members), &list));
        for (int64_t i = 0; i < tdi_json_length(members); i++)
            TDI_TRY(tdi_in_member(build_level(&self, tdi_json_at(members, i), &list->items[i]), i));
        return tdi_read_stack(TDI_TAKE(list), tdi_json_get(level, "stack_dim"),
                              tdi_json_get(level, "stack_dim_name"), out);
    }
    if (!tdi_json_is_object(keys))
        return tdi_damaged("\"keys\" is missing or is not an object");
    TDI_TRY(tdi_read_dict(tdi_json_get(level, "batch_size"), "batch_size",
                          tdi_json_get(level, "names"), out));
    self.td = *out;
    TDI_TRY(tdi_json_each_member(keys, build_entry, &self));
    return tdi_read_class(*out, tdi_json_get(level, "class"));
}

static tdict_status read_metadata(tdict *td, tdi_json *metadata)
{
    TDI_BUFFER(text);
    if (metadata)
        tdi_json_print(metadata, &text);
    TDI_TRY(tdi_buffer_status(&text));
    return tdi_attach_metadata(td, (tdi_name){text.data, text.size});
}

static tdict_status apply(tdi_reader *reader, tdi_name json, tdi_fetch_fn *fetch, void *context,
                          tdict **td)
{
    const tdi_table *table = (*td)->table;
    TDI_AUTO_JSON tdi_json *manifest = NULL;
    TDI_AUTO_DICT tdict *built = NULL;
    TDI_AUTO_DICT tdict *wanted = NULL;
    TDI_AUTO_FREE bool *used = calloc(table->used + 1, sizeof *used);
    if (!used)
        return tdi_no_memory();
    TDI_TRY(tdi_json_parse_within(json.text, json.length, &reader->budget, &manifest));
    int64_t version;
    if (!tdi_json_integer(tdi_json_get(manifest, "version"), &version) ||
        version != MANIFEST_VERSION)
        return tdi_fail(TDICT_E_UNSUPPORTED, "its version is not %d", MANIFEST_VERSION);
    TDI_TRY(tdi_wanted_keys(reader, &wanted));
    TDI_TRY(build_level(&(building){reader, *td, used, NULL, -1, wanted, fetch, context},
                        tdi_json_get(manifest, "root"), &built));
    TDI_TRY(read_metadata(built, tdi_json_get(manifest, "metadata")));
    TDI_EACH_ENTRY (entry, table)
        if (!wanted && !used[entry - table->entries])
            return tdi_damaged("it has no key for the array %s",
                               TDI_QUOTE(entry->field->name.text, entry->field->name.length));
    TDI_SWAP(*td, built);
    return TDICT_OK;
}

tdict_status tdi_manifest_apply(tdi_reader *reader, tdi_name json, tdict **td)
{
    return tdi_manifest_fetch(reader, json, NULL, NULL, td);
}

tdict_status tdi_manifest_fetch(tdi_reader *reader, tdi_name json, tdi_fetch_fn *fetch,
                                void *context, tdict **td)
{
    return tdi_in_file(apply(reader, json, fetch, context, td), "the manifest of its keys");
}
