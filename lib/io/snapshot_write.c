#include "io/snapshot.h"

#ifdef HAVE_LZ4

#include "base/crc32.h"
#include "base/threads.h"
#include "dict/format.h"

#include <lz4frame.h>

enum {
    BATCH_CHUNKS = 32,
    /* Less than this is gathered with its neighbours, so that there is work for every thread. */
    DIRECT_BYTES = 4 * TDI_CHUNK_BYTES,
    /* Less than this shares a chunk, so that a frame's own bytes stay a small part. */
    OWN_CHUNK_BYTES = 64 << 10
};

/* Checking the compressed bytes is the quicker, and the index guards their order. */
static const LZ4F_preferences_t preferences = {
    .frameInfo = {.blockSizeID = LZ4F_max64KB,
                  .blockMode = LZ4F_blockIndependent,
                  .blockChecksumFlag = LZ4F_blockChecksumEnabled},
    .autoFlush = 1};

typedef struct chunk {
    const char *data;
    size_t size, stored;
} chunk;

typedef struct packer {
    tdi_outlet outlet;
    tdi_file_outlet *file;
    tdi_storage *gathered, *frames; /* each with a place for every chunk of a batch */
    size_t frame_room;
    chunk chunks[BATCH_CHUNKS];
    int count;
    bool last_is_open; /* to more small things */
    tdi_buffer index;
} packer;

static void free_packer(packer *self)
{
    tdi_storage_drop(self->gathered, 1);
    tdi_storage_drop(self->frames, 1);
    tdi_buffer_free(&self->index);
}

static char *frame_at(const packer *self, int64_t position)
{
    return self->frames->base + (size_t)position * self->frame_room;
}

static void compress_chunk(void *context, int64_t position)
{
    packer *self = context;
    chunk *it = &self->chunks[position];
    it->stored = LZ4F_compressFrame(frame_at(self, position), self->frame_room, it->data, it->size,
                                    &preferences);
}

static tdict_status write_batch(packer *self)
{
    tdi_parallel_for(self->count, compress_chunk, self);
    for (int i = 0; i < self->count; i++) {
        const chunk *it = &self->chunks[i];
        if (LZ4F_isError(it->stored))
            return tdi_fail(TDICT_E_OS, "LZ4 failed: %s", LZ4F_getErrorName(it->stored));
        TDI_TRY(tdi_put(&self->file->outlet, frame_at(self, i), (int64_t)it->stored));
        tdi_chunk_sizes sizes = {(uint32_t)it->stored, (uint32_t)it->size};
        tdi_buffer_append(&self->index, &sizes, sizeof sizes);
    }
    self->count = 0;
    self->last_is_open = false;
    return TDICT_OK;
}

static tdict_status add_to_batch(packer *self, const char *data, size_t size, bool copies)
{
    bool is_small = copies && size < OWN_CHUNK_BYTES;
    if (!is_small || !self->last_is_open ||
        self->chunks[self->count - 1].size + size > TDI_CHUNK_BYTES) {
        if (self->count == BATCH_CHUNKS)
            TDI_TRY(write_batch(self));
        self->chunks[self->count] = (chunk){
            .data = copies ? self->gathered->base + self->count * (size_t)TDI_CHUNK_BYTES : data};
        self->count++;
    }
    chunk *last = &self->chunks[self->count - 1];
    if (copies)
        memcpy((char *)last->data + last->size, data, size);
    last->size += size;
    self->last_is_open = is_small;
    return TDICT_OK;
}

static tdict_status put_in_chunks(tdi_outlet *outlet, const char *data, int64_t size,
                                  int64_t row_bytes)
{
    packer *self = (packer *)outlet;
    int64_t most =
        row_bytes > TDI_CHUNK_BYTES ? TDI_CHUNK_BYTES : TDI_CHUNK_BYTES / row_bytes * row_bytes;
    const tdi_header *header = (const tdi_header *)data;
    if (!self->count && !self->index.size && header->tree_bytes > TDI_SNAPSHOT_TREE_BYTES)
        return tdi_fail(TDICT_E_LIMIT,
                        "a snapshot's keys and shapes may take 16 MiB; save a native file");
    for (int64_t done = 0; done < size; done += most)
        TDI_TRY(add_to_batch(self, data + done, (size_t)TDI_MIN(size - done, most),
                             size < DIRECT_BYTES));
    return size < DIRECT_BYTES ? TDICT_OK : write_batch(self);
}

static tdict_status write_index(packer *self)
{
    tdi_outlet *file = &self->file->outlet;
    TDI_TRY(tdi_buffer_status(&self->index));
    tdi_snapshot_tail tail = {(uint32_t)TDI_ITEMS(&self->index, tdi_chunk_sizes),
                              tdi_crc32(0, self->index.data, self->index.size)};
    const uint32_t frame[] = {TDI_SKIPPABLE_FRAME, (uint32_t)(self->index.size + sizeof tail)};
    TDI_TRY(tdi_put(file, frame, sizeof frame));
    TDI_TRY(tdi_put_buffer(file, &self->index));
    return tdi_put(file, &tail, sizeof tail);
}

tdict_status tdi_snapshot_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    TDI_TRY(tdi_snapshot_check_dicts(all->root->td));
    TDI_CLEANUP(free_packer)
    packer self = {.outlet = {put_in_chunks, file->outlet.meter},
                   .file = file,
                   .frame_room = LZ4F_compressFrameBound(TDI_CHUNK_BYTES, &preferences)};
    TDI_TRY(tdi_heap_new(BATCH_CHUNKS * (int64_t)TDI_CHUNK_BYTES, false, &self.gathered));
    TDI_TRY(tdi_heap_new(BATCH_CHUNKS * (int64_t)self.frame_room, false, &self.frames));
    tdi_snapshot_head head = {.version = TDI_SNAPSHOT_VERSION};
    memcpy(head.magic, TDI_SNAPSHOT_MAGIC, sizeof head.magic);
    TDI_TRY(tdi_put(&file->outlet, &head, sizeof head));
    TDI_TRY(tdi_put_native(all, &self.outlet, NULL));
    TDI_TRY(write_batch(&self));
    return write_index(&self);
}

#else

tdict_status tdi_snapshot_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    (void)all;
    (void)file;
    return tdi_no_lz4();
}

#endif
