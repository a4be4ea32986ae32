#include "dict/core/lookup.h"

#include "dict/tensor/tensor.h"
#include "dict/write/txn.h"

#include <tdict/memory.h>

typedef struct visitor {
    tdi_visit_fn *visit;
    void *context;
} visitor;

static tdict_status descend(const visitor *who, const tdict *td, const tdi_map *map, tdict_key key,
                            const tdi_stack_position *stacks);

static tdict_status enter(const visitor *who, const tdi_cursor *at, const tdi_entry *entry,
                          tdict_key key, const tdi_stack_position *stacks)
{
    if (!entry)
        return tdi_no_such_key();
    if (key.count == 1)
        return who->visit(who->context, at, entry, stacks);
    tdict *child;
    TDI_TRY(tdi_child(at->td, entry, &child));
    return descend(who, child, at->pending, tdi_key_rest(key), stacks);
}

static tdict_status descend(const visitor *who, const tdict *td, const tdi_map *map, tdict_key key,
                            const tdi_stack_position *stacks)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    if (!tdi_cursor_is_stack(&at)) {
        tdi_name name = tdi_key_first(key);
        return tdi_in_name(enter(who, &at, tdi_table_find(at.td->table, name), key, stacks), name);
    }
    tdi_stack_position here = {stacks, at.td->stack_dim, 0, (int64_t)tdi_child_count(at.td)};
    for (; here.position < here.count; here.position++)
        TDI_TRY(tdi_in_member(
            descend(who, tdi_child_at(at.td, (size_t)here.position), NULL, key, &here),
            here.position));
    return TDICT_OK;
}

tdict_status tdi_visit(const tdict *td, const tdi_map *map, tdict_key key, tdi_visit_fn *visit,
                       void *context)
{
    TDI_TRY(tdi_key_check(key));
    return descend(&(visitor){visit, context}, td, map, key, NULL);
}

tdict_status tdi_visited_leaf(const tdi_cursor *at, const tdi_entry *entry, tdict_entry_kind kind,
                              tdi_leaf *leaf)
{
    tdict_entry_kind found = entry->field->kind;
    if (kind ? found != kind : found == TDICT_NESTED)
        return tdi_wrong_kind(found, kind ? kind : TDICT_LEAF);
    return tdi_leaf_with_data(at->td, entry, at->map, leaf);
}

typedef struct wanted_leaf {
    tdict_entry_kind kind;
    tdi_leaf *leaf;
} wanted_leaf;

static tdict_status take_leaf(void *context, const tdi_cursor *at, const tdi_entry *entry,
                              const tdi_stack_position *stacks)
{
    const wanted_leaf *wanted = context;
    TDI_TRY(tdi_visited_leaf(at, entry, wanted->kind, wanted->leaf));
    if (stacks || at->map->picks)
        return tdi_fail(TDICT_E_NO_VIEW,
                        "an entry seen through %s has no single address; copy it with "
                        "tdict_get_copy(), or the dict with tdict_contiguous()",
                        stacks ? "a lazy stack" : "an index array or mask");
    return TDICT_OK;
}

tdict_status tdi_find_leaf(const tdict *td, tdict_key key, tdict_entry_kind kind, tdi_leaf *leaf)
{
    return tdi_visit(td, NULL, key, take_leaf, &(wanted_leaf){kind, leaf});
}

/* The cursor may end with the visit, and its lineage with it. */
static tdict_status keep_leaf(void *context, const tdi_cursor *at, const tdi_entry *entry,
                              const tdi_stack_position *stacks)
{
    tdi_kept_leaf *kept = context;
    TDI_TRY(take_leaf(&(wanted_leaf){kept->kind, &kept->leaf}, at, entry, stacks));
    TDI_TRY(tdi_leaf_inherit_lineage(at->td, entry, &kept->leaf));
    for (int i = 0; i < 2; i++)
        kept->held[i] = tdi_lineage_retain(kept->leaf.lineage[i]);
    return TDICT_OK;
}

tdict_status tdi_find_leaf_to_keep(const tdict *td, tdict_key key, tdict_entry_kind kind,
                                   tdi_kept_leaf *out)
{
    out->kind = kind;
    return tdi_visit(td, NULL, key, keep_leaf, out);
}

tdict_status tdict_get(const tdict *td, tdict_key key, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_KEPT_LEAF(found);
    TDI_TRY(tdi_find_leaf_to_keep(td, key, TDICT_LEAF, &found));
    return tdi_tensor_of_leaf(&found.leaf, out);
}

tdict_status tdict_peek(const tdict *td, tdict_key key, tdict_array *out)
{
    TDI_REQUIRE(out);
    out->data = NULL;
    TDI_REQUIRE(td);
    tdi_leaf leaf;
    TDI_TRY(tdi_find_leaf(td, key, TDICT_LEAF, &leaf));
    tdi_leaf_to_array(&leaf, out);
    return TDICT_OK;
}

static tdict_status find_row_major(const tdict *td, tdict_key key, tdict_dtype dtype,
                                   tdi_leaf *leaf)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_find_leaf(td, key, TDICT_LEAF, leaf));
    tdict_status status = TDICT_OK;
    if (leaf->device.type == TDICT_CUDA)
        status = tdi_fail(TDICT_E_STATE,
                          "the leaf is on %s, where the host cannot use its address; "
                          "copy it with tdict_read()",
                          tdict_device_name(leaf->device));
    else if (leaf->dtype != dtype)
        status = tdi_fail(TDICT_E_DTYPE, "the leaf is %s, not %s", tdict_dtype_name(leaf->dtype),
                          tdict_dtype_name(dtype));
    else if (!tdi_leaf_is_row_major(leaf))
        status = tdi_fail(TDICT_E_NO_VIEW, "the leaf is not row-major; tdict_peek() gives strides");
    else if ((uintptr_t)(leaf->base + leaf->offset) % (uintptr_t)tdi_word_size(dtype))
        status =
            tdi_fail(TDICT_E_NO_VIEW, "the leaf is not aligned; open its file with TDICT_ALIGN, "
                                      "or take the address from tdict_peek()");
    return tdi_in_path(status, key);
}

void *tdict_data(const tdict *td, tdict_key key, tdict_dtype dtype)
{
    tdi_leaf leaf;
    return find_row_major(td, key, dtype, &leaf) ? NULL : leaf.base + leaf.offset;
}

const void *tdict_const_data(const tdict *td, tdict_key key, tdict_dtype dtype)
{
    return tdict_data(td, key, dtype);
}

typedef struct reading {
    tdi_txn *txn;
    const tdi_leaf *into;
} reading;

static tdict_status queue_read(void *context, const tdi_cursor *at, const tdi_entry *entry,
                               const tdi_stack_position *stacks)
{
    const reading *read = context;
    tdi_leaf source, target = *read->into;
    tdi_dims whole;
    TDI_TRY(tdi_visited_leaf(at, entry, tdi_leaf_is_text(&target) ? TDICT_NON_TENSOR : TDICT_LEAF,
                             &source));
    TDI_TRY(tdi_stacked_shape(tdi_leaf_shape(&source), stacks, &whole));
    if (!tdi_same_shape(tdi_dims_shape(&whole), tdi_leaf_shape(&target)))
        return tdi_fail(TDICT_E_SHAPE, "cannot read shape %s into shape %s",
                        TDI_SHOW(tdi_dims_shape(&whole)), TDI_SHOW(tdi_leaf_shape(&target)));
    TDI_TRY(tdi_leaf_fit(&target, tdi_dims_shape(&whole), stacks));
    return tdi_txn_copy_leaf(read->txn, &target, &source);
}

tdict_status tdi_txn_read_entry(tdi_txn *txn, const tdict *td, tdict_key key, const tdi_leaf *into)
{
    return tdi_visit(td, NULL, key, queue_read, &(reading){txn, into});
}

tdict_status tdi_read_entry(const tdict *td, tdict_key key, const tdi_leaf *into)
{
    TDI_TXN(txn);
    TDI_TRY(tdi_txn_read_entry(&txn, td, key, into));
    return tdi_txn_commit(&txn);
}

tdict_status tdict_read(const tdict *td, tdict_key key, const tdict_array *into)
{
    TDI_REQUIRE(td);
    tdi_leaf target;
    TDI_TRY(tdi_leaf_of_array(into, &target));
    return tdi_read_entry(td, key, &target);
}

static tdict_status get_dict(const tdict *td, const void *context, tdict **out)
{
    const tdict_key *key = context;
    if (td->kind != TDICT_DENSE) {
        TDI_TRY(tdi_transform_parts(td, get_dict, key, out));
        (*out)->locked = td->parent && td->locked; /* a lock that its parent does not have */
        return TDICT_OK;
    }
    tdi_name name = tdi_key_first(*key);
    const tdi_entry *entry = tdi_table_find(td->table, name);
    tdict *child = NULL;
    TDI_TRY(tdi_in_name(entry ? tdi_child(td, entry, &child) : tdi_no_such_key(), name));
    if (key->count == 1) {
        *out = tdict_retain(child);
        return TDICT_OK;
    }
    tdict_key rest = tdi_key_rest(*key);
    return tdi_in_name(get_dict(child, &rest, out), name);
}

/* A sub-dict may select only some members of a stack, and so have more keys than it. */
static tdict_status get_dict_of_selected(const tdict *sub, tdict_key key, tdict **out)
{
    TDI_CURSOR(at);
    TDI_AUTO_DICT tdict *nested = NULL;
    TDI_TRY(tdi_cursor_open(&at, sub, NULL));
    TDI_TRY(get_dict(at.td, &key, &nested));
    return tdi_sub_new(nested, at.pending ? at.pending : &tdi_identity_map, out);
}

tdict_status tdict_get_dict(const tdict *td, tdict_key key, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(tdi_key_check(key));
    tdict_status status = get_dict(td, &key, out);
    return status == TDICT_E_KEY && td->parent ? get_dict_of_selected(td, key, out) : status;
}

/* Only keys matter here, so frozen children do as well as live ones and nothing is allocated. */
tdict_entry_kind tdi_kind_at(const tdict *td, tdict_key key)
{
    if (td->parent)
        return tdi_kind_at(td->parent, key);
    if (td->kind == TDICT_LAZY_STACK) {
        tdict_entry_kind kind = tdi_kind_at(tdi_child_at(td, 0), key);
        for (size_t i = 1; kind && i < tdi_child_count(td); i++)
            if (tdi_kind_at(tdi_child_at(td, i), key) != kind)
                return 0;
        return kind;
    }
    const tdi_entry *entry = tdi_table_find(td->table, tdi_key_first(key));
    if (!entry || key.count == 1)
        return entry ? entry->field->kind : 0;
    if (entry->field->kind != TDICT_NESTED)
        return 0;
    return tdi_kind_at(tdi_children_to_read(td)->items[entry->child], tdi_key_rest(key));
}

bool tdict_contains(const tdict *td, tdict_key key)
{
    if (!td || tdi_key_check(key))
        return false;
    /* A sub-dict may select only some members of a stack, and so have more keys than it. */
    TDI_CURSOR(at);
    return tdi_kind_at(tdi_cursor_open(&at, td, NULL) ? td : at.td, key);
}
