/* Reading an LZ4 snapshot. Only the chunks that hold wanted bytes are expanded. */
#include "io/formats/snapshot.h"

#ifdef HAVE_LZ4

#include "base/crc32.h"
#include "base/threads.h"
#include "dict/arena/format.h"
#include "dict/edit/bind.h"
#include "io/stored.h"
#include "storage/paging.h"

#include <inttypes.h>
#include <lz4frame.h>

enum { MOST_EXPANSION = 255, CHUNKS_PER_TASK = 4 };

/* Where a chunk starts, in the snapshot and in the native file. An extra one marks the end. */
typedef struct chunk_start {
    int64_t stored, full;
} chunk_start;

/* A placeholder for the native file: storage with a size but no bytes. */
typedef struct snapshot {
    tdi_storage storage;
    tdi_reader *reader; /* only while the file is being opened */
    int64_t chunks;
    char *recent; /* one chunk, expanded; may be NULL */
    int64_t recent_chunk;
    chunk_start starts[];
} snapshot;

/* Some of the native file's bytes, and where they are to go. */
typedef struct byte_range {
    int64_t from, size;
    char *to;
} byte_range;

typedef struct chunk_read {
    int64_t chunk;
    const byte_range *first; /* of the ranges that overlap the chunk */
} chunk_read;

typedef struct expansion {
    const snapshot *of;
    const byte_range *end;
    const chunk_read *reads;
    int64_t count;
    const tdi_storage *target; /* may be NULL */
    const char *_Atomic failure;
} expansion;

static const char out_of_memory[] = "out of memory";

static const char *expand_chunk(const snapshot *self, LZ4F_dctx *context, int64_t chunk, char *to)
{
    const chunk_start *at = &self->starts[chunk];
    tdi_storage *file = self->reader->file;
    size_t stored = (size_t)(at[1].stored - at->stored), full = (size_t)(at[1].full - at->full);
    size_t read = stored, written = full;
    size_t left = LZ4F_decompress(context, to, &written, file->base + at->stored, &read, NULL);
    if (LZ4F_isError(left))
        return LZ4F_getErrorName(left);
    return left || read != stored || written != full ? "it has another size than the index says"
                                                     : NULL;
}

static const char *read_chunk(const expansion *self, LZ4F_dctx *context, const chunk_read *it,
                              char **spare)
{
    int64_t start = self->of->starts[it->chunk].full, end = self->of->starts[it->chunk + 1].full;
    const byte_range *wanted = it->first;
    bool direct = wanted->from <= start && end <= wanted->from + wanted->size;
    if (!direct && !*spare && !(*spare = malloc(TDI_CHUNK_BYTES)))
        return out_of_memory;
    char *to = direct ? wanted->to + (start - wanted->from) : *spare;
    const char *failure = expand_chunk(self->of, context, it->chunk, to);
    /* Unmapping interrupts the other threads, and gains little if the result is to stay in RAM. */
    if (!self->target || self->target->backing == TDICT_FILE) {
        const chunk_start *at = &self->of->starts[it->chunk];
        const tdi_storage *file = self->of->reader->file;
        tdi_evict_range(file, file->base + at->stored, at[1].stored - at->stored);
    }
    if (direct && self->target)
        tdi_evict_range(self->target, to, end - start);
    for (; !failure && !direct && wanted != self->end && wanted->from < end; wanted++) {
        int64_t low = TDI_MAX(start, wanted->from),
                high = TDI_MIN(end, wanted->from + wanted->size);
        memcpy(wanted->to + (low - wanted->from), to + (low - start), (size_t)(high - low));
    }
    return failure;
}

static void run_task(void *context, int64_t task)
{
    expansion *self = context;
    TDI_AUTO_FREE char *spare = NULL;
    LZ4F_dctx *lz4 = NULL;
    const char *failure =
        LZ4F_createDecompressionContext(&lz4, LZ4F_VERSION) ? out_of_memory : NULL;
    int64_t end = TDI_MIN((task + 1) * CHUNKS_PER_TASK, self->count);
    for (int64_t i = task * CHUNKS_PER_TASK; !failure && !self->failure && i < end; i++)
        failure = read_chunk(self, lz4, &self->reads[i], &spare);
    if (failure)
        self->failure = failure;
    LZ4F_freeDecompressionContext(lz4);
}

static int64_t chunk_around(const snapshot *self, int64_t offset)
{
    int64_t low = 0;
    for (int64_t high = self->chunks - 1; low < high;) {
        int64_t middle = high - (high - low) / 2;
        if (self->starts[middle].full <= offset)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* The ranges are sorted, disjoint, not empty, and within the native file. Each chunk is expanded
 * once. */
static tdict_status expand(const snapshot *self, const byte_range *ranges, size_t count,
                           const tdi_storage *target)
{
    TDI_BUFFER(reads);
    int64_t next = 0;
    for (const byte_range *it = ranges; it != ranges + count; it++) {
        int64_t first = chunk_around(self, it->from),
                last = chunk_around(self, it->from + it->size - 1);
        for (next = TDI_MAX(next, first); next <= last; next++)
            tdi_buffer_append(&reads, &(chunk_read){next, it}, sizeof(chunk_read));
    }
    TDI_TRY(tdi_buffer_status(&reads));
    expansion work = {self,
                      ranges + count,
                      (chunk_read *)reads.data,
                      (int64_t)TDI_ITEMS(&reads, chunk_read),
                      target,
                      NULL};
    tdi_parallel_for((work.count + CHUNKS_PER_TASK - 1) / CHUNKS_PER_TASK, run_task, &work);
    const char *failure = work.failure;
    if (failure == out_of_memory)
        return tdi_no_memory();
    return failure ? tdi_damaged("a compressed chunk is damaged: %s", failure) : TDICT_OK;
}

/* Thousands of non-tensor entries may share a chunk, and are asked for one by one. */
static tdict_status expand_one(snapshot *self, byte_range wanted, const tdi_storage *target)
{
    int64_t chunk = chunk_around(self, wanted.from);
    int64_t start = self->starts[chunk].full, end = self->starts[chunk + 1].full;
    if (wanted.from + wanted.size > end)
        return expand(self, &wanted, 1, target);
    if (!self->recent || self->recent_chunk != chunk) {
        free(TDI_TAKE(self->recent));
        TDI_AUTO_FREE char *whole = malloc((size_t)(end - start));
        if (!whole)
            return tdi_no_memory();
        TDI_TRY(expand(self, &(byte_range){start, end - start, whole}, 1, NULL));
        self->recent = TDI_TAKE(whole);
        self->recent_chunk = chunk;
    }
    memcpy(wanted.to, self->recent + (wanted.from - start), (size_t)wanted.size);
    return TDICT_OK;
}

static tdict_status read_bytes(void *context, int64_t offset, int64_t size, tdi_storage **out)
{
    snapshot *self = context;
    TDI_TRY(tdi_expansion_new(size, tdi_spills(self->reader, size), out));
    if (size)
        TDI_TRY(expand_one(self, (byte_range){offset, size, (*out)->base}, *out));
    tdi_reader_adopt(self->reader, *out);
    return TDICT_OK;
}

static void destroy_snapshot(tdi_storage *storage)
{
    free(((snapshot *)storage)->recent);
    free(storage);
}

static tdict_status refuse_to_load(tdi_storage *storage)
{
    (void)storage;
    return tdi_fail(TDICT_E_STATE, "the snapshot was opened with TDICT_STRUCTURE_ONLY");
}

static tdict_status find_index(const tdi_storage *file, tdi_snapshot_tail *tail, int64_t *at)
{
    tdi_snapshot_head head;
    uint32_t frame[2];
    int64_t room = file->size - (int64_t)(sizeof head + sizeof frame + sizeof *tail);
    if (room < 0)
        return tdi_damaged("the snapshot is cut short");
    memcpy(&head, file->base, sizeof head);
    if (head.version != TDI_SNAPSHOT_VERSION || head.reserved)
        return tdi_damaged("snapshot version %u, where this release reads version %d", head.version,
                           TDI_SNAPSHOT_VERSION);
    memcpy(tail, file->base + file->size - sizeof *tail, sizeof *tail);
    int64_t bytes = tail->chunks * (int64_t)sizeof(tdi_chunk_sizes);
    *at = file->size - (int64_t)sizeof *tail - bytes;
    if (bytes && bytes <= room)
        memcpy(frame, file->base + *at - sizeof frame, sizeof frame);
    if (!bytes || bytes > room || frame[0] != TDI_SKIPPABLE_FRAME ||
        frame[1] != bytes + sizeof *tail ||
        tdi_crc32(0, file->base + *at, (size_t)bytes) != tail->checksum)
        return tdi_damaged("the snapshot's index is damaged or missing; was the file cut short?");
    return TDICT_OK;
}

static tdict_status read_index(tdi_reader *reader, tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = destroy_snapshot, .load = refuse_to_load};
    tdi_snapshot_tail tail;
    int64_t index;
    TDI_TRY(find_index(reader->file, &tail, &index));
    TDI_TRY(tdi_reader_charge(reader, tail.chunks, sizeof(chunk_start) + sizeof(chunk_read)));
    snapshot *self = malloc(sizeof *self + (tail.chunks + (size_t)1) * sizeof(chunk_start));
    if (!self)
        return tdi_no_memory();
    *self = (snapshot){{.fd = -1, .ops = &ops, .refs = 1}, reader, .chunks = tail.chunks};
    *out = &self->storage;
    tdi_reader_adopt(reader, *out);
    chunk_start *at = self->starts;
    *at = (chunk_start){sizeof(tdi_snapshot_head), 0};
    for (tdi_chunk_sizes sizes; at != self->starts + self->chunks; at++) {
        memcpy(&sizes, reader->file->base + index + (size_t)(at - self->starts) * sizeof sizes,
               sizeof sizes);
        if (!sizes.full || sizes.full > TDI_CHUNK_BYTES ||
            sizes.full / MOST_EXPANSION > sizes.stored)
            return tdi_damaged("a chunk of %u bytes cannot expand to %u", sizes.stored, sizes.full);
        at[1] =
            (chunk_start){(int64_t)((uint64_t)at->stored + sizes.stored), at->full + sizes.full};
    }
    self->storage.size = at->full;
    if (at->stored != index - 2 * (int64_t)sizeof(uint32_t) ||
        at->full < (int64_t)sizeof(tdi_header))
        return tdi_damaged("the snapshot's chunks do not add up to its length");
    return TDICT_OK;
}

static tdict_status verify_all(const snapshot *self)
{
    enum { STEP_BYTES = 32 << 20 };
    TDI_AUTO_STORAGE tdi_storage *scratch = NULL;
    TDI_TRY(tdi_heap_new(TDI_MIN(self->storage.size, STEP_BYTES), false, &scratch));
    for (int64_t at = 0; at < self->storage.size; at += STEP_BYTES)
        TDI_TRY(expand(
            self, &(byte_range){at, TDI_MIN(self->storage.size - at, STEP_BYTES), scratch->base}, 1,
            NULL));
    return TDICT_OK;
}

static int64_t count_dicts(const tdict *td)
{
    int64_t count = 1;
    TDI_EACH_CHILD (child, td)
        count += count_dicts(child);
    return count;
}

tdict_status tdi_snapshot_check_dicts(const tdict *td)
{
    if (count_dicts(td) <= TDI_SNAPSHOT_DICTS)
        return TDICT_OK;
    return tdi_fail(
        TDICT_E_LIMIT,
        "a snapshot may have %d dicts and stack members; a native file has no such limit",
        TDI_SNAPSHOT_DICTS);
}

tdict_status tdi_snapshot_read(tdi_reader *reader, tdict **out)
{
    TDI_AUTO_STORAGE tdi_storage *placeholder = NULL;
    TDI_AUTO_STORAGE tdi_storage *tree = NULL;
    TDI_TRY(read_index(reader, &placeholder));
    snapshot *self = (snapshot *)placeholder;
    tdi_header header;
    TDI_TRY(expand_one(self, (byte_range){0, sizeof header, (char *)&header}, NULL));
    TDI_TRY(tdi_header_check(&header, placeholder->size));
    if (header.tree_bytes > TDI_SNAPSHOT_TREE_BYTES)
        return tdi_too_much_structure();
    if (reader->opts.flags & TDICT_VERIFY)
        TDI_TRY(verify_all(self));
    TDI_TRY(read_bytes(self, sizeof header, (int64_t)header.tree_bytes, &tree));
    reader->placeholder = tdi_storage_retain(placeholder);
    TDI_TRY(tdi_tree_decode(&header, tree->base, placeholder, read_bytes, out));
    return tdi_snapshot_check_dicts(*out);
}

static int by_place(const void *left, const void *right)
{
    return TDI_COMPARE(((const byte_range *)left)->from, ((const byte_range *)right)->from);
}

/* A range of rows of a row-major leaf is one run of bytes. */
static tdict_status add_leaf_range(const tdi_item *item, tdi_storage *target, tdi_buffer *ranges)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(item->td, item->entry, &item->td->map, &leaf));
    byte_range wanted = {leaf.offset, item->bytes, target->base + item->offset};
    tdi_buffer_append(ranges, &wanted, item->bytes ? sizeof wanted : 0);
    return tdi_buffer_status(ranges);
}

static tdict_status bind_expanded(const tdi_item *item, tdi_storage *target, tdict *holder)
{
    tdi_leaf leaf;
    tdi_dims shape = tdi_item_shape(item);
    tdi_leaf_row_major(target, tdi_item_dtype(item), tdi_dims_shape(&shape), &leaf);
    leaf.offset = item->offset;
    leaf.is_unbatched = item->entry->is_unbatched;
    return tdi_bind_here(NULL, holder, tdi_item_key(item),
                         &(tdi_value){.leaf = &leaf, .like = item->entry->field});
}

tdict_status tdi_snapshot_expand(tdi_reader *reader, const tdict *wanted, tdict **out)
{
    TDI_ENTRY_LIST(before);
    TDI_ENTRY_LIST(after);
    TDI_TRY(tdict_shallow_copy(wanted, out));
    TDI_TRY(tdi_list_entries(wanted, &before));
    TDI_TRY(tdi_list_entries(*out, &after));
    int64_t bytes = 0;
    TDI_EACH_LEAF(item, &before)
    {
        item->offset = bytes;
        bytes += TDI_ROUND_UP(item->bytes, TDI_ALIGNMENT);
    }
    TDI_AUTO_STORAGE tdi_storage *target = NULL;
    TDI_BUFFER(ranges);
    TDI_TRY(tdi_expansion_new(bytes, tdi_spills(reader, bytes), &target));
    TDI_EACH_LEAF(item, &before)
    TDI_TRY(add_leaf_range(item, target, &ranges));
    if (ranges.size) {
        qsort(ranges.data, TDI_ITEMS(&ranges, byte_range), sizeof(byte_range), by_place);
        TDI_TRY(expand((snapshot *)reader->placeholder, (byte_range *)ranges.data,
                       TDI_ITEMS(&ranges, byte_range), target));
    }
    tdi_reader_adopt(reader, target);
    TDI_EACH_LEAF(item, &before)
    TDI_TRY(bind_expanded(item, target, after.root[item - before.root].td));
    return TDICT_OK;
}

#else

tdict_status tdi_snapshot_read(tdi_reader *reader, tdict **out)
{
    (void)reader;
    (void)out;
    return tdi_no_lz4();
}

tdict_status tdi_snapshot_expand(tdi_reader *reader, const tdict *wanted, tdict **out)
{
    (void)wanted;
    return tdi_snapshot_read(reader, out);
}

#endif
