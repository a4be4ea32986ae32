/* The memory that an optimizer writes: the parameters, their rounded copies and their state. */
#include "base/buffer.h"
#include "train/optimizer/optimizer.h"

#include <tdict/memory.h>

static tdict_status join_key(tdict_key key, tdi_buffer *out)
{
    for (; key.count; key = tdi_key_rest(key)) {
        tdi_name part = tdi_key_first(key);
        tdi_buffer_append(out, part.text, part.length);
        tdi_buffer_append(out, ".", key.count > 1);
    }
    return tdi_buffer_status(out);
}

static tdict_status describe(const tdict_optimizer *self, tdi_parameter *p)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_find_leaf(self->td, p->key, TDICT_LEAF, &leaf));
    TDI_TRY(tdi_dims_join(&p->shape, tdi_leaf_shape(&leaf), TDICT_NO_DIMS));
    p->count = tdi_numel(tdi_leaf_shape(&leaf));
    return TDICT_OK;
}

static tdict_status freeze(tdict_optimizer *self, const tdict_freeze *rule)
{
    bool matched = false;
    TDI_EACH_PARAMETER (p, self) {
        TDI_BUFFER(name);
        TDI_TRY(join_key(p->key, &name));
        if (memmem(name.data ? name.data : "", name.size, rule->pattern, strlen(rule->pattern))) {
            p->frozen_until = TDI_MAX(p->frozen_until, rule->until);
            matched = true;
        }
    }
    if (!matched)
        return tdi_fail(TDICT_E_ARG, "no parameter's key contains the frozen pattern '%s'",
                        rule->pattern);
    return TDICT_OK;
}

static tdict_status cut_into_chunks(tdict_optimizer *self)
{
    size_t most = self->count + (size_t)(self->floats / TDI_CHUNK_FLOATS);
    if (!(self->chunks = calloc(most, sizeof *self->chunks)))
        return tdi_no_memory();
    TDI_EACH_PARAMETER (p, self)
        for (int64_t start = 0; start < p->count; start += TDI_CHUNK_FLOATS)
            self->chunks[self->chunk_count++] = (tdi_parameter_chunk){.of = p, .start = start};
    return TDICT_OK;
}

tdict_status tdi_list_parameters(tdict_optimizer *self)
{
    TDI_TRY(tdict_keys(self->td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &self->keys));
    size_t count = tdict_key_list_size(self->keys);
    if (!count)
        return tdi_fail(TDICT_E_ARG, "there are no parameters to optimize");
    self->parameters = calloc(count, sizeof *self->parameters);
    self->written = calloc(2 * count, sizeof *self->written);
    if (!self->parameters || !self->written)
        return tdi_no_memory();
    self->count = count;
    TDI_EACH_PARAMETER (p, self) {
        p->key = tdict_key_list_at(self->keys, (size_t)(p - self->parameters));
        TDI_TRY(describe(self, p));
        if ((self->floats += p->count) > TDI_MAX_BYTES / (int64_t)sizeof(float))
            return tdi_fail(TDICT_E_LIMIT, "the parameters are too large to address");
    }
    for (size_t i = 0; i < self->opts.frozen_count; i++)
        TDI_TRY(freeze(self, &self->opts.frozen[i]));
    /* Check the leaves before allocating chunks, since an expanded leaf can have a huge shape and
     * no memory. */
    TDI_TRY(tdi_find_parameters(self));
    return cut_into_chunks(self);
}

tdict_status tdi_check_real_dtype(tdict_dtype dtype)
{
    if (dtype != TDICT_FLOAT32 && dtype != TDICT_FLOAT16 && dtype != TDICT_BFLOAT16)
        return tdi_fail(TDICT_E_DTYPE, "it is %s, where float32, float16 or bfloat16 is needed",
                        tdict_dtype_name(dtype));
    return TDICT_OK;
}

tdict_status tdi_check_shape_is(tdict_shape shape, tdict_shape wanted)
{
    if (!tdi_same_shape(shape, wanted))
        return tdi_fail(TDICT_E_SHAPE, "it has shape %s, where %s is needed", TDI_SHOW(shape),
                        TDI_SHOW(wanted));
    return TDICT_OK;
}

static bool is_parameter(const tdict_optimizer *self, tdict_key key)
{
    TDI_EACH_PARAMETER (p, self) {
        tdict_key a = p->key, b = key;
        while (a.count && b.count && tdi_same_name(tdi_key_first(a), tdi_key_first(b))) {
            a = tdi_key_rest(a);
            b = tdi_key_rest(b);
        }
        if (!a.count && !b.count)
            return true;
    }
    return false;
}

tdict_status tdi_check_no_others(const tdict_optimizer *self, const tdict *td, int64_t bytes)
{
    if (tdict_bytes(td) == bytes)
        return TDICT_OK;
    tdict_key_list *keys;
    TDI_TRY(tdict_keys(td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    size_t other = 0, count = tdict_key_list_size(keys);
    while (other < count && is_parameter(self, tdict_key_list_at(keys, other)))
        other++;
    if (other < count)
        (void)tdi_in_path(tdi_fail(TDICT_E_KEY, "the optimizer has no such parameter"),
                          tdict_key_list_at(keys, other));
    else
        tdi_error_set("some members of a lazy stack have leaves that others lack");
    tdict_key_list_release(keys);
    return TDICT_E_KEY;
}

bool tdi_is_plain_on_host(const tdi_leaf *leaf)
{
    uintptr_t address = (uintptr_t)leaf->base + (uintptr_t)leaf->offset;
    return leaf->device.type != TDICT_CUDA && tdi_leaf_is_row_major(leaf) &&
           address % (uintptr_t)tdi_item_size(leaf->dtype) == 0;
}

static int64_t bytes_of(const tdi_leaf *leaf)
{
    return tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype);
}

static tdi_written span_of(const tdi_leaf *leaf, const tdi_parameter *p)
{
    int64_t low = 0, size = bytes_of(leaf) ? tdi_leaf_extent(leaf, &low) : 0;
    uintptr_t start = (uintptr_t)leaf->base + (uintptr_t)low + leaf->storage->alias;
    return (tdi_written){start, start + (uintptr_t)size, p};
}

static tdict_status take_target(tdict_optimizer *self, const tdi_parameter *p, const tdi_leaf *leaf)
{
    TDI_TRY(tdi_check_shape_is(tdi_leaf_shape(leaf), tdi_parameter_shape(p)));
    if (leaf->read_only)
        return tdi_not_writable(leaf);
    if (p->count && tdi_leaf_is_row_major(leaf))
        self->written[self->written_count++] = span_of(leaf, p);
    return TDICT_OK;
}

static tdict_status take_values(tdict_optimizer *self, tdi_parameter *p, const tdi_leaf *leaf)
{
    if (leaf->dtype != TDICT_FLOAT32)
        return tdi_fail(TDICT_E_DTYPE, "it is %s, where float32 is needed; see 'rounded'",
                        tdict_dtype_name(leaf->dtype));
    if (leaf->device.type == TDICT_CUDA)
        return tdi_fail(TDICT_E_STATE, "it is on %s, where host memory is needed; see 'rounded'",
                        tdict_device_name(leaf->device));
    if (!tdi_is_plain_on_host(leaf))
        return tdi_fail(TDICT_E_NO_VIEW, "it is not row-major and aligned; clone the dict");
    p->values = (float *)(leaf->base + leaf->offset);
    return take_target(self, p, leaf);
}

static tdict_status take_rounded(tdict_optimizer *self, tdi_parameter *p, const tdi_leaf *leaf)
{
    TDI_TRY(tdi_check_real_dtype(leaf->dtype));
    char *data = tdi_is_plain_on_host(leaf) ? leaf->base + leaf->offset : NULL;
    p->rounded = (tdi_host_array){data, leaf->dtype};
    return take_target(self, p, leaf);
}

static tdict_status take_each(tdict_optimizer *self, const tdict *td, const char *what,
                              tdict_status (*take)(tdict_optimizer *, tdi_parameter *,
                                                   const tdi_leaf *))
{
    tdict_status status = TDICT_OK;
    int64_t bytes = 0;
    TDI_EACH_PARAMETER (p, self) {
        tdi_leaf leaf;
        if ((status = tdi_find_leaf(td, p->key, TDICT_LEAF, &leaf)) ||
            (status = tdi_in_path(take(self, p, &leaf), p->key)))
            break;
        bytes += bytes_of(&leaf);
    }
    if (status || (status = tdi_check_no_others(self, td, bytes)))
        tdi_error_prefix("%s", what);
    return status;
}

static int by_start(const void *a, const void *b)
{
    return TDI_COMPARE(((const tdi_written *)a)->start, ((const tdi_written *)b)->start);
}

static tdict_status refuse_overlap(const tdi_parameter *a, const tdi_parameter *b)
{
    TDI_BUFFER(name);
    TDI_TRY(join_key(b->key, &name));
    if (a == b)
        tdi_error_set("it shares memory with its rounded copy");
    else
        tdi_error_set("it shares memory with '%s'; keep one, and add their gradients", name.data);
    return tdi_in_path(TDICT_E_ARG, a->key);
}

static int by_overlap(const void *left, const void *right)
{
    const tdi_written *a = left, *b = right;
    return a->end <= b->start ? -1 : a->start >= b->end;
}

static const tdi_written *find_written(const tdict_optimizer *self, const tdi_leaf *leaf)
{
    tdi_written span = span_of(leaf, NULL);
    return bsearch(&span, self->written, self->written_count, sizeof span, by_overlap);
}

bool tdi_update_writes(const tdict_optimizer *self, const tdi_leaf *plain)
{
    return find_written(self, plain);
}

/* Strided copies may interleave, as columns do, so they are only checked against the other
 * leaves. */
static tdict_status check_strided(tdict_optimizer *self, tdi_parameter *p, const tdi_leaf *leaf)
{
    const tdi_written *met =
        p->count && !tdi_leaf_is_row_major(leaf) ? find_written(self, leaf) : NULL;
    return met ? tdi_fail(TDICT_E_ARG, "its strides reach across a parameter, or another's copy")
               : TDICT_OK;
}

tdict_status tdi_find_parameters(tdict_optimizer *self)
{
    self->written_count = 0;
    TDI_TRY(take_each(self, self->td, "parameters", take_values));
    if (self->opts.rounded)
        TDI_TRY(take_each(self, self->opts.rounded, "rounded", take_rounded));
    tdi_written *spans = self->written;
    qsort(spans, self->written_count, sizeof *spans, by_start);
    for (size_t i = 1; i < self->written_count; i++)
        if (spans[i].start < spans[i - 1].end)
            return refuse_overlap(spans[i].of, spans[i - 1].of);
    if (self->opts.rounded && self->written_count < 2 * self->count)
        return take_each(self, self->opts.rounded, "rounded", check_strided);
    return TDICT_OK;
}

static int64_t room_needed(const tdi_parameter *p, tdi_part part)
{
    int64_t bytes = TDI_MAX(p->count, 1) * (int64_t)sizeof(float);
    return p->wants[part] && !p->storage[part] ? TDI_ROUND_UP(bytes, TDI_ALIGNMENT) : 0;
}

/* Parts that are first needed in the same step share one block, so that it is large enough for huge
 * pages. */
static tdict_status reserve_part(tdict_optimizer *self, tdi_part part)
{
    TDI_AUTO_STORAGE tdi_storage *block = NULL;
    int64_t size = 0, used = 0;
    TDI_EACH_PARAMETER (p, self)
        size += room_needed(p, part);
    if (!size)
        return TDICT_OK;
    TDI_TRY(tdi_heap_new(size, false, &block));
    TDI_EACH_PARAMETER (p, self) {
        int64_t room = room_needed(p, part);
        if (room) {
            p->storage[part] = tdi_storage_retain(block);
            p->part[part] = (float *)(block->base + used);
            used += room;
        }
    }
    return TDICT_OK;
}

tdict_status tdi_reserve_parts(tdict_optimizer *self)
{
    for (tdi_part part = 0; part < TDI_PARTS; part++)
        TDI_TRY(reserve_part(self, part));
    return TDICT_OK;
}

void tdi_part_leaf(const tdi_parameter *p, tdi_part part, tdi_leaf *leaf)
{
    tdi_leaf_row_major(p->storage[part], TDICT_FLOAT32, tdi_parameter_shape(p), leaf);
    leaf->offset = (char *)p->part[part] - leaf->base;
}

tdict_status tdi_add_rounded_copies(const tdict_optimizer *self, tdi_txn *txn)
{
    TDI_EACH_PARAMETER (p, self) {
        if (!self->opts.rounded || !p->will_update || p->rounded.data)
            continue;
        tdi_leaf copy;
        TDI_TRY(tdi_find_leaf(self->opts.rounded, p->key, TDICT_LEAF, &copy));
        TDI_TRY(tdi_txn_read_entry(txn, self->td, p->key, &copy));
    }
    return TDICT_OK;
}
