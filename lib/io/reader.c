#include "io/reader.h"

#include "base/utf8.h"
#include "dict/core/attributes.h"
#include "dict/core/lookup.h"
#include "dict/core/unbatched.h"
#include "dict/edit/batch.h"
#include "dict/edit/bind.h"
#include "dict/non_tensor/text.h"
#include "io/formats/memmap_dir.h"
#include "io/non_tensor.h"
#include "kernel/copy/cast.h"
#include "storage/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <tdict/non_tensor.h>

/* About what a handle with its table takes, and an entry in one. */
enum { HANDLE_BYTES = 1536, ENTRY_BYTES = 256 };

tdict_status tdi_reader_map(const tdi_reader *self, int directory, const char *name,
                            tdi_storage **out)
{
    TDI_AUTO_CLOSE int fd = tdi_open_file(directory, name, self->opts.access == TDICT_READ_WRITE);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open");
    return tdi_file_open(fd, self->opts.access, out);
}

tdict_status tdi_reader_charge(tdi_reader *self, int64_t count, int64_t bytes)
{
    if (count > self->budget / TDI_MAX(bytes, 1))
        return tdi_too_much_structure();
    self->budget -= count * bytes;
    return TDICT_OK;
}

void tdi_reader_adopt(const tdi_reader *self, tdi_storage *copy)
{
    copy->backing = TDICT_FILE;
    copy->read_only = copy->shares_writes = self->opts.access != TDICT_COPY_ON_WRITE;
}

tdict_status tdi_reader_skip_pickle(const tdi_reader *self, const char *entry)
{
    if (!(self->opts.flags & TDICT_SKIP_PICKLES))
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "%s is a Python pickle, which could run code and is never loaded; "
                        "TDICT_SKIP_PICKLES (--skip-pickles) leaves it out",
                        TDI_QUOTE(entry, strlen(entry)));
    if (self->opts.skipped)
        self->opts.skipped(entry, self->opts.context);
    return TDICT_OK;
}

/* Other failures do not matter: either a dict around the key is wanted whole, or no dict could have
 * the key. */
tdict_status tdi_wanted_keys(const tdi_reader *self, tdict **out)
{
    TDI_TRY(self->opts.key_count ? tdict_new(TDICT_NO_DIMS, out) : TDICT_OK);
    for (size_t i = 0; i < self->opts.key_count; i++)
        if (tdict_set_json(*out, self->opts.keys[i], "null") == TDICT_E_NO_MEMORY)
            return TDICT_E_NO_MEMORY;
    return TDICT_OK;
}

bool tdi_is_wanted(const tdict *wanted, tdi_name key, const tdict **inside)
{
    const tdi_entry *entry = wanted ? tdi_table_find(wanted->table, key) : NULL;
    if (inside)
        *inside =
            entry && entry->field->kind == TDICT_NESTED ? tdi_child_at(wanted, entry->child) : NULL;
    return entry || !wanted;
}

tdict_status tdi_wrong_size(int64_t bytes, const tdi_leaf *leaf)
{
    return tdi_damaged("it has %" PRId64 " bytes, where %s %s takes %" PRId64, bytes,
                       tdict_dtype_name(leaf->dtype), TDI_SHOW(tdi_leaf_shape(leaf)),
                       tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype));
}

tdict_status tdi_leaf_integer(const tdi_leaf *leaf, int64_t position, int64_t *out)
{
    if ((leaf->dtype != TDICT_INT64 && leaf->dtype != TDICT_INT32) ||
        position >= tdi_numel(tdi_leaf_shape(leaf)))
        return tdi_damaged("%s %s is not a table of its pieces", tdict_dtype_name(leaf->dtype),
                           TDI_SHOW(tdi_leaf_shape(leaf)));
    TDI_TRY(tdi_storage_load(leaf->storage));
    const char *table = tdi_storage_if_loaded(leaf->storage)->base + leaf->offset;
    tdi_cast(TDICT_INT64, (char *)out, 0, leaf->dtype,
             table + position * tdi_item_size(leaf->dtype), 0, 1);
    return TDICT_OK;
}

tdict_status tdi_read_shape(const tdi_json *list, const char *what, tdi_dims *out)
{
    if (tdi_json_length(list) < 0)
        return tdi_damaged("\"%s\" is missing or is not a list", what);
    TDI_TRY(tdi_rank_check((int)TDI_MIN(tdi_json_length(list), INT_MAX)));
    out->rank = (int)tdi_json_length(list);
    for (int d = 0; d < out->rank; d++)
        if (!tdi_json_integer(tdi_json_at(list, d), &out->size[d]))
            return tdi_damaged("\"%s\" holds something that is not a length", what);
    return tdi_shape_check(tdi_dims_shape(out), 1);
}

static tdict_status read_dim_name(const tdi_json *value, tdi_field **out)
{
    if (!tdi_json_word(value))
        return TDICT_OK;
    TDI_BUFFER(name);
    tdi_json_append_string(value, &name);
    TDI_TRY(tdi_buffer_status(&name));
    return tdi_field_new((tdi_name){name.data, name.size}, 0, 0, TDICT_NO_DIMS, out);
}

tdict_status tdi_read_torch_leaf(const tdi_json *dtype, const tdi_json *shape, tdi_leaf *out)
{
    const char *name = tdi_json_word(dtype);
    if (!name || strncmp(name, TDI_DTYPE_PREFIX, strlen(TDI_DTYPE_PREFIX)) != 0)
        return tdi_damaged("\"dtype\" is missing or is not one of PyTorch's");
    tdict_dtype type;
    tdi_dims dims;
    TDI_TRY(tdict_dtype_from_name(name + strlen(TDI_DTYPE_PREFIX), &type));
    TDI_TRY(tdi_read_shape(shape, "shape", &dims));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&dims), tdi_item_size(type)));
    tdi_leaf_row_major(NULL, type, tdi_dims_shape(&dims), out);
    return TDICT_OK;
}

tdict_status tdi_read_dict(const tdi_json *batch, const char *what, const tdi_json *names,
                           tdict **out)
{
    tdi_dims dims;
    TDI_TRY(tdi_read_shape(batch, what, &dims));
    TDI_TRY(tdict_new(tdi_dims_shape(&dims), out));
    tdi_table *table = (*out)->table;
    table->named = tdi_json_length(names) == dims.rank;
    for (int d = 0; table->named && d < dims.rank; d++)
        TDI_TRY(read_dim_name(tdi_json_at(names, d), &table->names[d]));
    return TDICT_OK;
}

tdict_status tdi_read_stack(tdict_list *members, const tdi_json *dim, const tdi_json *name,
                            tdict **out)
{
    TDI_AUTO_LIST tdict_list *owned = members;
    TDI_ENTRY(named);
    int64_t position;
    if (!tdi_json_integer(dim, &position) || position != (int)position)
        return tdi_damaged("\"stack_dim\" is missing or is not a dim");
    if (!members->count || members->count > TDICT_MAX_ENTRIES)
        return tdi_damaged("a lazy stack of %zu members", members->count);
    TDI_TRY(read_dim_name(name, &named.field));
    return tdi_stack_new(TDI_TAKE(owned), (int)position, named.field, out);
}

static tdict_status check_is_new(const tdict *td, tdi_name key)
{
    return tdi_table_find(td->table, key) ? tdi_damaged("the key occurs twice") : TDICT_OK;
}

tdict_status tdi_add_leaf(tdict *td, tdi_name key, const tdi_leaf *leaf)
{
    TDI_TRY(check_is_new(td, key));
    return tdi_bind_here(NULL, td, key, &(tdi_value){.leaf = leaf});
}

tdict_status tdi_add_unmarked(tdi_reader *self, tdict *td, tdi_name key, tdi_leaf *leaf)
{
    if (tdi_starts_with(tdi_leaf_shape(leaf), tdi_batch(td))) {
        self->has_batched |= td->map.rank > 0;
    } else {
        tdi_mark_unbatched(leaf);
        if (!*self->misfit)
            snprintf(self->misfit, sizeof self->misfit,
                     "%.64s does not start with the batch size %.128s",
                     TDI_QUOTE(key.text, key.length), TDI_SHOW(tdi_batch(td)));
    }
    return tdi_add_leaf(td, key, leaf);
}

tdict_status tdi_check_any_batched(const tdi_reader *self)
{
    if (*self->misfit && !self->has_batched && !self->opts.key_count)
        return tdi_damaged("the shape of %s, nor does any other", self->misfit);
    return TDICT_OK;
}

tdict_status tdi_read_class(tdict *td, const tdi_json *name)
{
    static const char *const others[] = {TDI_CLASS_DENSE,    TDI_CLASS_STACK,
                                         TDI_CLASS_SUB_DICT, TDI_CLASS_ONE_VALUE,
                                         TDI_CLASS_METADATA, TDI_CLASS_VALUES};
    tdi_name text = tdi_name_of(tdi_json_word(name) ? tdi_json_word(name) : "");
    bool is_tensorclass = tdi_name_starts_with(text, tdi_name_of("<class '"));
    for (size_t i = 0; i < TDI_COUNT(others); i++)
        is_tensorclass &= !tdi_name_is(text, others[i]);
    return is_tensorclass ? tdi_attach_class(td, text) : TDICT_OK;
}

tdict_status tdi_add_child(tdict *td, tdi_name key, tdict *child)
{
    TDI_TRY(check_is_new(td, key));
    TDI_TRY(tdi_check_starts_with(tdi_batch(child), tdi_batch(td)));
    return tdi_edit_put_child(NULL, td, key, child);
}

/* A stack's entry is one in every member, each with its own copy of the key. */
static tdict_status charge_entry(tdi_reader *self, const tdict *td, tdi_name key)
{
    if (td->table)
        return tdi_reader_charge(self, 1, ENTRY_BYTES + (int64_t)key.length);
    TDI_EACH_CHILD (member, td)
        TDI_TRY(charge_entry(self, member, key));
    return TDICT_OK;
}

tdict_status tdi_add_text(tdi_reader *self, tdict *td, tdi_name key, tdi_storage *text,
                          tdict_shape shape)
{
    TDI_TRY(tdi_reader_charge(self, 1, tdi_text_bytes(tdi_text_of(text))));
    if (!td->table)
        TDI_TRY(charge_entry(self, td, key));
    tdi_reader_adopt(self, text);
    tdi_leaf leaf;
    tdi_leaf_row_major(text, 0, shape, &leaf);
    return td->table ? tdi_add_leaf(td, key, &leaf)
                     : tdi_bind_one(td, tdi_key_of(&key), &(tdi_value){.leaf = &leaf});
}

tdict_status tdi_add_json(tdi_reader *self, tdict *td, tdi_name key, tdi_json *value,
                          bool per_element, const tdi_json *given)
{
    tdi_dims own;
    int64_t length = TDI_MAX(tdi_json_length(value), 0);
    tdict_shape shape = per_element && !td->map.rank ? tdi_shape_of(1, &length) : tdi_batch(td);
    if (per_element && given) {
        TDI_TRY(tdi_read_shape(given, "shape", &own));
        shape = tdi_dims_shape(&own);
    }
    TDI_AUTO_STORAGE tdi_storage *text = NULL;
    TDI_TRY(tdi_text_from_json(value, shape, per_element, &text));
    return tdi_add_text(self, td, key, text, shape);
}

static int64_t bytes_of_view(const tdict *td)
{
    int64_t bytes = HANDLE_BYTES + (td->table ? (int64_t)td->table->used * ENTRY_BYTES : 0);
    TDI_EACH_CHILD (child, td)
        bytes += bytes_of_view(child);
    return bytes;
}

int64_t tdi_bytes_of_row(const tdict *td)
{
    return bytes_of_view(td) /
           (td->kind == TDICT_LAZY_STACK && !td->stack_dim ? td->map.size[0] : 1);
}

/* A lazy stack of the rows of `td`, or of `count` empty dicts if that is NULL. */
static tdict_status stack_of_rows(tdi_reader *self, const tdict *td, int64_t count, tdict **out)
{
    TDI_AUTO_LIST tdict_list *rows = NULL;
    TDI_TRY(tdi_reader_charge(self, count, td ? bytes_of_view(td) : HANDLE_BYTES));
    TDI_TRY(tdi_list_new((size_t)count, &rows));
    for (int64_t i = 0; i < count; i++)
        TDI_TRY(td ? tdict_index(td, TDICT_AT(i), &rows->items[i])
                   : tdict_new(TDICT_NO_DIMS, &rows->items[i]));
    return tdi_stack_new(TDI_TAKE(rows), 0, td ? tdi_dim_field(td, 0) : NULL, out);
}

tdict_status tdi_add_ragged(tdi_reader *self, tdict **td, tdi_name key, int64_t count,
                            tdi_piece_fn *get_piece, void *context)
{
    bool has_rows = (*td)->map.rank;
    if (has_rows && (*td)->map.size[0] != count)
        return tdi_damaged("a ragged leaf of %" PRId64 " pieces in batch size %s", count,
                           TDI_SHOW(tdi_batch(*td)));
    if (!count)
        return tdi_fail(TDICT_E_UNSUPPORTED, "a ragged leaf with no pieces");
    TDI_AUTO_DICT tdict *stack = NULL;
    if ((*td)->table)
        TDI_TRY(stack_of_rows(self, has_rows ? *td : NULL, count, &stack));
    else
        stack = tdict_retain(*td);
    TDI_TRY(charge_entry(self, stack, key));
    for (int64_t i = 0; i < count; i++) {
        tdi_leaf piece;
        TDI_TRY(tdi_in_member(get_piece(context, i, &piece), i));
        TDI_TRY(tdi_in_member(tdi_add_leaf(tdi_member_to_change(stack, (size_t)i),
                                           has_rows ? key : tdi_name_of("value"), &piece),
                              i));
    }
    if (!has_rows)
        return tdi_add_child(*td, key, stack);
    TDI_SWAP(*td, stack);
    return TDICT_OK;
}
