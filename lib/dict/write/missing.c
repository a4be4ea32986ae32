/* Writes that first add the keys which the destination lacks. The keys go in through an undo log
 * and the values through a transaction, so that a refusal of either changes nothing. */
#include "dict/backing/backing.h"
#include "dict/core/lookup.h"
#include "dict/edit/batch.h"
#include "dict/edit/bind.h"
#include "dict/write/write.h"
#include "kernel/copy/overlap.h"

/* Some entries of the source, and the dense dict or sub-dict that lacks them. */
typedef struct addition {
    tdict *holder, *entries;
} addition;

typedef struct adding_write {
    tdi_edit edit;
    tdi_buffer additions;
    /* Keys were added through a sub-dict, and others then bound. That may have replaced an entry
     * that is yet to be written, whose memory then lasts only as long as the edit. */
    bool may_have_replaced;
    tdict *dense; /* see tdi_txn_update() */
    tdi_txn txn;
} adding_write;

static void free_write(adding_write *self)
{
    const addition *all = (const addition *)self->additions.data;
    for (size_t i = 0; i < TDI_ITEMS(&self->additions, addition); i++) {
        tdict_release(all[i].holder);
        tdict_release(all[i].entries);
    }
    tdi_buffer_free(&self->additions);
    tdi_free_deferred(&self->edit);
    tdict_release(self->dense);
    tdi_txn_free(&self->txn);
}

typedef struct search {
    tdi_buffer *additions;
    const tdict_place *device; /* of a dict around the one that is being searched, or NULL */
} search;

static tdict_status record_addition(const search *self, tdict *td, tdict **entries)
{
    if (self->device && !td->parent)
        TDI_TRY(tdi_view_to_device(entries, self->device));
    addition *added = tdi_buffer_extend(self->additions, sizeof *added);
    if (!added)
        return tdi_no_memory();
    *added = (addition){tdict_retain(td), TDI_TAKE(*entries)};
    return TDICT_OK;
}

static tdi_member_fn find_missing;

static tdict_status find_in_nested(search *self, tdict *td, const tdict *src, tdict_key key)
{
    TDI_AUTO_DICT tdict *nested = NULL;
    TDI_AUTO_DICT tdict *source = NULL;
    TDI_TRY(tdict_get_dict(td, key, &nested));
    TDI_TRY(tdict_get_dict(src, key, &source));
    return tdi_in_path(find_missing(self, nested, source), key);
}

static tdict_status find_missing(void *outer, tdict *td, const tdict *src)
{
    search self = *(const search *)outer;
    tdict_place own;
    TDI_TRY(tdi_check_batches_agree(tdi_batch(src), tdi_batch(td)));
    self.device = self.device ? self.device : tdi_place_beside(td, &own);
    /* Of a source with fewer batch dims, only the missing entries have to fit the stack. One that
     * is a stack itself is still sliced whole, since its members may differ in keys. */
    bool is_stack = td->kind == TDICT_LAZY_STACK;
    if (is_stack && (src->map.rank >= td->map.rank || tdict_key_count(src) < 0))
        return tdi_each_member_slice(td, src, find_missing, &self);
    TDI_AUTO_KEYS tdict_key_list *keys = NULL;
    TDI_BUFFER(missing);
    TDI_TRY(tdict_keys(src, 0, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_key key = tdict_key_list_at(keys, i);
        tdict_entry_kind existing = tdi_kind_at(td, key);
        if (!existing)
            tdi_buffer_append(&missing, &key, sizeof key);
        else if (existing == TDICT_NESTED && tdi_kind_at(src, key) == TDICT_NESTED)
            TDI_TRY(find_in_nested(&self, td, src, key));
    }
    TDI_TRY(tdi_buffer_status(&missing));
    if (!missing.size)
        return TDICT_OK;
    TDI_AUTO_DICT tdict *entries = NULL;
    TDI_TRY(tdict_select(src, (const tdict_key *)missing.data, TDI_ITEMS(&missing, tdict_key), 0,
                         &entries));
    return is_stack ? tdi_each_member_slice(td, entries, find_missing, &self)
                    : record_addition(&self, td, &entries);
}

/* A sub-dict cannot bind, so its parent gets zeros to write to. It takes only what a dense dict of
 * its batch size could bind: nothing is broadcast, and no member's missing leaf is made up. */
static tdict_status add_through_sub(adding_write *self, const addition *one)
{
    TDI_AUTO_DICT tdict *dense = NULL;
    TDI_TRY(tdict_new(tdi_batch(one->holder), &dense));
    TDI_TRY(tdict_update(dense, one->entries));
    TDI_TRY(tdi_add_missing(&self->edit, one->holder, one->entries));
    return tdi_txn_copy(&self->txn, one->holder, NULL, one->entries, NULL);
}

/* The write is worked out first, so that it leaves out the entries that are bound. */
static tdict_status bind_and_write(adding_write *self, tdict *td, const tdict *src, uint32_t flags)
{
    TDI_TRY(find_missing(&(search){&self->additions, NULL}, td, src));
    TDI_TRY(tdi_txn_update(&self->txn, td, NULL, src, flags | TDICT_SKIP_MISSING, &self->dense));
    self->txn.same_values = true; /* the first sub-dict of a parent chooses the dtype for all */
    const addition *all = (const addition *)self->additions.data;
    bool any_through_sub = false;
    for (size_t i = 0; i < TDI_ITEMS(&self->additions, addition); i++) {
        bool is_sub = all[i].holder->parent;
        TDI_TRY(is_sub ? add_through_sub(self, &all[i])
                       : tdi_bind_all(&self->edit, all[i].holder, all[i].entries));
        self->may_have_replaced |= any_through_sub && !is_sub;
        any_through_sub |= is_sub;
    }
    return tdi_queue_deferred(&self->edit, &self->txn);
}

static tdict_status add_and_write(adding_write *self, tdict *td, const tdi_map *map,
                                  const tdict *src, uint32_t flags)
{
    TDI_TRY(map ? tdi_add_missing_at(&self->edit, td, map, src)
                : tdi_add_missing(&self->edit, td, src));
    if (map && !tdi_numel(tdi_map_shape(map))) /* it reaches no member of a stack */
        flags |= TDICT_SKIP_MISSING;
    return tdi_txn_update(&self->txn, td, map, src, flags, &self->dense);
}

/* Overlap takes a temporary, for which there may be no memory once it is too late to undo. */
static bool is_large_without_overlap(const tdi_copy_queue *queue)
{
    int64_t bytes = 0;
    for (size_t i = 0; i < queue->count && bytes < TDICT_LARGE_COPY; i++)
        bytes += queue->ops[i].bytes;
    return bytes >= TDICT_LARGE_COPY && tdi_sources_are_apart(queue);
}

/* Once other threads run, the edit can no longer be undone, so it ends before the copy starts. */
static tdict_status commit_without_gil(adding_write *self, const tdict *td, const tdict *src,
                                       const tdict_gil *gil)
{
    tdi_txn *txn = &self->txn;
    TDI_TRY(tdi_edit_end(&self->edit, txn->text ? tdi_text_writes_prepare(txn->text) : TDICT_OK));
    /* The shallow copies keep the memory alive if another thread removes keys. If they cannot be
     * made, the GIL stays held instead. */
    TDI_AUTO_DICT tdict *to = NULL;
    TDI_AUTO_DICT tdict *from = NULL;
    bool is_kept = !tdict_shallow_copy(td, &to) && !tdict_shallow_copy(src, &from);
    TDI_TRY(is_kept ? TDI_WITHOUT_GIL(gil, tdi_copy_queue_run_apart(&txn->queue))
                    : tdi_copy_queue_run_apart(&txn->queue));
    if (txn->text)
        tdi_text_writes_apply(txn->text);
    return TDICT_OK;
}

tdict_status tdi_write_adding(tdict *td, const tdi_map *map, const tdict *src, uint32_t flags,
                              const tdict_gil *gil)
{
    TDI_CLEANUP(free_write) adding_write self = {0};
    tdi_txn_init(&self.txn);
    tdict_status status = flags & TDICT_BIND_MISSING ? bind_and_write(&self, td, src, flags)
                                                     : add_and_write(&self, td, map, src, flags);
    if (!status && gil && !self.may_have_replaced && is_large_without_overlap(&self.txn.queue))
        return commit_without_gil(&self, td, src, gil);
    return tdi_edit_end(&self.edit, status ? status : tdi_txn_commit(&self.txn));
}
