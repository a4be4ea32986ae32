#include "io/formats/snapshot.h"

#ifdef HAVE_LZ4

#include "base/crc32.h"
#include "base/threads.h"
#include "dict/arena/format.h"

#include <errno.h>
#include <lz4frame.h>
#include <stdio.h>

enum {
    BATCH_CHUNKS = 20,
    /* Less than this is gathered with its neighbours, so that there is work for every thread. */
    DIRECT_BYTES = 4 * TDI_CHUNK_BYTES,
    /* Less than this shares a chunk, so that a frame's own bytes stay a small part. */
    OWN_CHUNK_BYTES = 64 << 10
};

/* Checksums of the compressed blocks are quicker than one of the content, and the index guards the
 * chunks' order. */
static const LZ4F_preferences_t preferences = {
    .frameInfo = {.blockSizeID = LZ4F_max64KB,
                  .blockMode = LZ4F_blockIndependent,
                  .blockChecksumFlag = LZ4F_blockChecksumEnabled},
    .autoFlush = 1};

typedef struct batch {
    int count;
    const char *data[BATCH_CHUNKS];
    size_t size[BATCH_CHUNKS], stored[BATCH_CHUNKS];
    tdi_storage *frames; /* a place for each */
} batch;

typedef struct packer {
    tdi_sink sink;
    tdi_file_sink *file;
    tdi_storage *gathered; /* a place for each chunk that is filling */
    size_t frame_room;
    batch filling, compressed;
    bool last_is_open; /* the last chunk can take more small pieces */
    tdi_buffer index;
    /* A failure to write, which may have been on another thread. */
    tdict_status status;
    int error;
    char message[256];
} packer;

static void free_packer(packer *self)
{
    tdi_storage_drop(self->gathered, 1);
    tdi_storage_drop(self->filling.frames, 1);
    tdi_storage_drop(self->compressed.frames, 1);
    tdi_buffer_free(&self->index);
}

static char *frame_at(const packer *self, const batch *of, int64_t position)
{
    return of->frames->base + (size_t)position * self->frame_room;
}

static tdict_status write_compressed(packer *self)
{
    const batch *it = &self->compressed;
    for (int i = 0; i < it->count; i++) {
        if (LZ4F_isError(it->stored[i]))
            return tdi_fail(TDICT_E_OS, "LZ4 failed: %s", LZ4F_getErrorName(it->stored[i]));
        TDI_TRY(tdi_put(&self->file->sink, frame_at(self, it, i), (int64_t)it->stored[i]));
        tdi_chunk_sizes sizes = {(uint32_t)it->stored[i], (uint32_t)it->size[i]};
        tdi_buffer_append(&self->index, &sizes, sizeof sizes);
    }
    return TDICT_OK;
}

/* The first task writes the batch before, so that no thread waits for the file. */
static void run_task(void *context, int64_t task)
{
    packer *self = context;
    batch *it = &self->filling;
    if (task--) {
        it->stored[task] = LZ4F_compressFrame(frame_at(self, it, task), self->frame_room,
                                              it->data[task], it->size[task], &preferences);
    } else if ((self->status = write_compressed(self))) {
        self->error = errno;
        snprintf(self->message, sizeof self->message, "%s", tdict_last_error());
    }
}

static tdict_status compress_batch(packer *self)
{
    tdi_parallel_for(1 + self->filling.count, run_task, self);
    TDI_SWAP(self->filling, self->compressed);
    self->filling.count = 0;
    self->last_is_open = false;
    if (!self->status)
        return TDICT_OK;
    tdi_error_set("%s", self->message);
    errno = self->error;
    return self->status;
}

static tdict_status add_to_batch(packer *self, const char *data, size_t size, bool copies)
{
    batch *it = &self->filling;
    bool is_small = copies && size < OWN_CHUNK_BYTES;
    if (!is_small || !self->last_is_open || it->size[it->count - 1] + size > TDI_CHUNK_BYTES) {
        if (it->count == BATCH_CHUNKS)
            TDI_TRY(compress_batch(self));
        it->data[it->count] =
            copies ? self->gathered->base + it->count * (size_t)TDI_CHUNK_BYTES : data;
        it->size[it->count++] = 0;
    }
    if (copies)
        memcpy((char *)it->data[it->count - 1] + it->size[it->count - 1], data, size);
    it->size[it->count - 1] += size;
    self->last_is_open = is_small;
    return TDICT_OK;
}

static tdict_status put_in_chunks(tdi_sink *sink, const char *data, int64_t size, int64_t row_bytes)
{
    packer *self = (packer *)sink;
    int64_t most =
        row_bytes > TDI_CHUNK_BYTES ? TDI_CHUNK_BYTES : TDI_CHUNK_BYTES / row_bytes * row_bytes;
    const tdi_header *header = (const tdi_header *)data;
    bool is_first = !self->filling.count && !self->compressed.count && !self->index.size;
    if (is_first && header->tree_bytes > TDI_SNAPSHOT_TREE_BYTES)
        return tdi_fail(TDICT_E_LIMIT,
                        "a snapshot's keys and shapes may take 16 MiB; save a native file");
    for (int64_t done = 0; done < size; done += most)
        TDI_TRY(add_to_batch(self, data + done, (size_t)TDI_MIN(size - done, most),
                             size < DIRECT_BYTES));
    return size < DIRECT_BYTES ? TDICT_OK : compress_batch(self);
}

static tdict_status write_index(packer *self)
{
    tdi_sink *file = &self->file->sink;
    TDI_TRY(tdi_buffer_status(&self->index));
    tdi_snapshot_tail tail = {(uint32_t)TDI_ITEMS(&self->index, tdi_chunk_sizes),
                              tdi_crc32(0, self->index.data, self->index.size)};
    const uint32_t frame[] = {TDI_SKIPPABLE_FRAME, (uint32_t)(self->index.size + sizeof tail)};
    TDI_TRY(tdi_put(file, frame, sizeof frame));
    TDI_TRY(tdi_put_buffer(file, &self->index));
    return tdi_put(file, &tail, sizeof tail);
}

tdict_status tdi_snapshot_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    TDI_TRY(tdi_snapshot_check_dicts(all->root->td));
    TDI_CLEANUP(free_packer)
    packer self = {.sink = {put_in_chunks, file->sink.progress},
                   .file = file,
                   .frame_room = LZ4F_compressFrameBound(TDI_CHUNK_BYTES, &preferences)};
    TDI_TRY(tdi_heap_new(BATCH_CHUNKS * (int64_t)TDI_CHUNK_BYTES, false, &self.gathered));
    TDI_TRY(tdi_heap_new(BATCH_CHUNKS * (int64_t)self.frame_room, false, &self.filling.frames));
    TDI_TRY(tdi_heap_new(BATCH_CHUNKS * (int64_t)self.frame_room, false, &self.compressed.frames));
    tdi_snapshot_head head = {.version = TDI_SNAPSHOT_VERSION};
    memcpy(head.magic, TDI_SNAPSHOT_MAGIC, sizeof head.magic);
    TDI_TRY(tdi_put(&file->sink, &head, sizeof head));
    TDI_TRY(tdi_put_native(all, &self.sink, false));
    TDI_TRY(compress_batch(&self));
    TDI_TRY(write_compressed(&self));
    return write_index(&self);
}

#else

tdict_status tdi_snapshot_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    (void)all;
    (void)file;
    return tdi_no_lz4();
}

#endif
