/* Listing keys. */
#include "base/buffer.h"
#include "base/opts.h"
#include "dict/core/lookup.h"

/* Keys are runs in three parallel arrays of parts. */
struct tdict_key_list {
    tdi_buffer ends; /* size_t for each key: where its run ends */
    tdi_buffer fields, texts, lengths;
};

typedef struct lister {
    tdict_key_list *list;
    uint32_t flags;
    /* The outermost stack on the path, if any, and how many parts lead to it. */
    const tdict *stack;
    size_t stack_depth;
    tdi_field *fields[TDICT_MAX_DEPTH];
    const char *texts[TDICT_MAX_DEPTH];
    size_t lengths[TDICT_MAX_DEPTH];
} lister;

static tdict_status add_key(const lister *self, size_t depth)
{
    tdict_key_list *list = self->list;
    tdi_buffer_append(&list->fields, self->fields, depth * sizeof(tdi_field *));
    TDI_TRY(tdi_buffer_status(&list->fields));
    for (size_t i = 0; i < depth; i++)
        tdi_field_retain(self->fields[i]);
    size_t end = TDI_ITEMS(&list->fields, tdi_field *);
    tdi_buffer_append(&list->texts, self->texts, depth * sizeof *self->texts);
    tdi_buffer_append(&list->lengths, self->lengths, depth * sizeof *self->lengths);
    tdi_buffer_append(&list->ends, &end, sizeof end);
    return list->texts.failed || list->lengths.failed || list->ends.failed ? tdi_no_memory()
                                                                           : TDICT_OK;
}

static bool is_in_every_member(const lister *self, size_t depth)
{
    size_t skipped = self->stack_depth;
    return !self->stack ||
           tdi_kind_at(self->stack, (tdict_key){depth - skipped, self->texts + skipped,
                                                self->lengths + skipped});
}

static tdict_status list_keys(lister *self, const tdict *td, size_t depth)
{
    const tdict *outer_stack = self->stack;
    for (; !td->table; td = td->parent ? td->parent : tdi_child_at(td, 0)) {
        if (!td->parent && !self->stack) {
            self->stack = td;
            self->stack_depth = depth;
        }
    }
    TDI_TRY(tdi_level_check((int)depth));
    TDI_EACH_ENTRY (entry, td->table) {
        tdi_field *field = self->fields[depth] = entry->field;
        self->texts[depth] = field->name.text;
        self->lengths[depth] = field->name.length;
        if (!is_in_every_member(self, depth + 1))
            continue;
        if (field->kind == TDICT_NESTED && (self->flags & TDICT_INCLUDE_NESTED))
            TDI_TRY(list_keys(self, tdi_children_to_read(td)->items[entry->child], depth + 1));
        if (field->kind == TDICT_LEAF || !(self->flags & TDICT_LEAVES_ONLY))
            TDI_TRY(add_key(self, depth + 1));
    }
    self->stack = outer_stack;
    return TDICT_OK;
}

tdict_status tdict_keys(const tdict *td, uint32_t flags, tdict_key_list **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(tdi_flags_check(flags, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY));
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, NULL));
    lister self = {.list = calloc(1, sizeof *self.list), .flags = flags};
    if (!self.list)
        return tdi_no_memory();
    tdict_status status = list_keys(&self, at.td, 0);
    if (status)
        tdict_key_list_release(self.list);
    else
        *out = self.list;
    return status;
}

size_t tdict_key_list_size(const tdict_key_list *list)
{
    return list ? TDI_ITEMS(&list->ends, size_t) : 0;
}

tdict_key tdict_key_list_at(const tdict_key_list *list, size_t position)
{
    if (position >= tdict_key_list_size(list))
        return TDICT_ROOT;
    const size_t *ends = (const size_t *)list->ends.data;
    size_t begin = position ? ends[position - 1] : 0;
    return (tdict_key){ends[position] - begin, (const char *const *)list->texts.data + begin,
                       (const size_t *)list->lengths.data + begin};
}

void tdict_key_list_release(tdict_key_list *list)
{
    if (!list)
        return;
    for (size_t i = 0; i < TDI_ITEMS(&list->fields, tdi_field *); i++)
        tdi_field_release(((tdi_field **)list->fields.data)[i]);
    tdi_buffer_free(&list->ends);
    tdi_buffer_free(&list->fields);
    tdi_buffer_free(&list->texts);
    tdi_buffer_free(&list->lengths);
    free(list);
}
