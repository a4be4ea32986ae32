#include "io/stored.h"

#include "base/crc32.h"
#include "base/quota.h"
#include "io/deflate.h"
#include "kernel/queue.h"
#include "storage/paging.h"

#include <inttypes.h>

enum { STEP_BYTES = 16 << 20, SMALLEST_SPILL = 64 << 10 };

typedef struct copy_to_be {
    tdi_storage storage;
    tdi_stored stored;
    int64_t word_bytes; /* that big-endian data is swapped in */
    bool spills;
    char path[];
} copy_to_be;

bool tdi_spills(tdi_reader *reader, int64_t bytes)
{
    reader->expanded = TDI_MIN(reader->expanded + bytes, TDI_MAX_BYTES);
    if (!reader->opts.max_memory && reader->expanded > TDI_SURELY_FITS)
        reader->opts.max_memory = tdi_memory_room("") / 2 + 1;
    if (!reader->opts.max_memory || reader->expanded <= reader->opts.max_memory)
        return false;
    /* A small thing is not worth a file, unless there are a great many. */
    if (bytes >= SMALLEST_SPILL || reader->unspilled > TDI_SURELY_FITS)
        return bytes > 0;
    reader->unspilled += bytes;
    return false;
}

tdict_status tdi_expansion_new(int64_t bytes, bool spills, tdi_storage **out)
{
    return spills ? tdi_scratch_file_new(bytes, out) : tdi_heap_new(bytes, false, out);
}

static tdict_status check_crc(const tdi_stored *stored, uint32_t crc)
{
    return stored->has_crc && crc != stored->crc ? tdi_damaged("the checksum of the data is wrong")
                                                 : TDICT_OK;
}

static tdict_status verify_in_place(const tdi_stored *stored)
{
    if (!stored->has_crc || stored->deflated)
        return TDICT_OK;
    uint32_t crc = 0;
    for (int64_t done = 0, step; done < stored->size; done += step) {
        char *from = stored->file->base + stored->offset + done;
        step = TDI_MIN(stored->size - done, STEP_BYTES);
        crc = tdi_crc32(crc, from, (size_t)step);
        tdi_forget_range(stored->file, from, step);
    }
    return check_crc(stored, crc);
}

tdict_status tdi_stored_read(const tdi_stored *stored, int64_t size, tdi_buffer *out)
{
    char *room = tdi_buffer_extend(out, (size_t)size);
    if (!room)
        return tdi_no_memory();
    TDI_INFLATER(inflater);
    if (stored->deflated) {
        TDI_TRY(tdi_inflater_new(stored->file->base + stored->offset, stored->size, &inflater));
        TDI_TRY(tdi_inflate(inflater, room, size));
    } else {
        memcpy(room, stored->file->base + stored->offset, (size_t)size);
    }
    return size < stored->full_size ? TDICT_OK
                                    : check_crc(stored, tdi_crc32(0, room, (size_t)size));
}

static void swap_bytes(void *data, int64_t size, int64_t word_bytes)
{
    for (int64_t i = 0; word_bytes == 2 && i < size / 2; i++)
        ((uint16_t *)data)[i] = __builtin_bswap16(((uint16_t *)data)[i]);
    for (int64_t i = 0; word_bytes == 4 && i < size / 4; i++)
        ((uint32_t *)data)[i] = __builtin_bswap32(((uint32_t *)data)[i]);
    for (int64_t i = 0; word_bytes == 8 && i < size / 8; i++)
        ((uint64_t *)data)[i] = __builtin_bswap64(((uint64_t *)data)[i]);
}

static tdict_status copy_bytes(char *dst, const char *src, int64_t size)
{
    TDI_CLEANUP(tdi_queue_free) tdi_queue queue;
    tdi_queue_init(&queue);
    TDI_TRY(tdi_queue_add_run(&queue, dst, 0, src, 0, size));
    tdi_queue_run_on_host(&queue);
    return TDICT_OK;
}

static tdict_status fill_copy(const copy_to_be *self, tdi_storage *copy)
{
    const tdi_stored *stored = &self->stored;
    char *source = stored->file->base + stored->offset;
    uint32_t crc = 0;
    TDI_INFLATER(inflater);
    if (stored->deflated) {
        TDI_BUFFER(skipped);
        TDI_TRY(tdi_inflater_new(source, stored->size, &inflater));
        if (!tdi_buffer_extend(&skipped, (size_t)stored->skip))
            return tdi_no_memory();
        TDI_TRY(tdi_inflate(inflater, skipped.data, stored->skip));
        crc = tdi_crc32(crc, skipped.data, skipped.size);
    }
    for (int64_t done = 0, step; done < self->storage.size; done += step) {
        char *to = copy->base + done;
        step = TDI_MIN(self->storage.size - done, STEP_BYTES);
        int64_t from = inflater ? tdi_inflater_consumed(inflater) : stored->skip + done;
        TDI_TRY(inflater ? tdi_inflate(inflater, to, step) : copy_bytes(to, source + from, step));
        if (inflater)
            crc = tdi_crc32(crc, to, (size_t)step);
        if (stored->big_endian)
            swap_bytes(to, step, self->word_bytes);
        tdi_forget_range(stored->file, source + from,
                         inflater ? tdi_inflater_consumed(inflater) - from : step);
        tdi_forget_range(copy, to, step);
    }
    return inflater ? check_crc(stored, crc) : TDICT_OK;
}

static tdict_status make_copy(copy_to_be *self, tdi_storage **out)
{
    TDI_TRY(tdi_expansion_new(self->storage.size, self->spills, out));
    TDI_TRY(fill_copy(self, *out));
    (*out)->backing = self->storage.backing;
    (*out)->read_only = self->storage.read_only;
    (*out)->shares_writes = self->storage.shares_writes;
    return TDICT_OK;
}

static tdict_status load(tdi_storage *storage)
{
    copy_to_be *self = (copy_to_be *)storage;
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    TDI_TRY(tdi_in_file(make_copy(self, &copy), self->path));
    tdi_storage_set_loaded(storage, copy);
    copy = NULL;
    return TDICT_OK;
}

static void destroy(tdi_storage *storage)
{
    tdi_storage_drop(storage->loaded, 1);
    tdi_storage_drop(((copy_to_be *)storage)->stored.file, 1);
    free(storage);
}

static const tdi_storage_ops ops = {.destroy = destroy, .load = load};

tdict_status tdi_expand_if_deflated(void *unused, tdi_storage *storage)
{
    (void)unused;
    bool due = storage->ops == &ops && !storage->loaded && ((copy_to_be *)storage)->stored.deflated;
    return due ? load(storage) : TDICT_OK;
}

static tdict_status promise_copy(tdi_reader *reader, const tdi_stored *stored, int64_t word_bytes,
                                 tdi_storage **out)
{
    if (reader->opts.access == TDICT_READ_WRITE)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "the data is %s, so writes could not reach the file; open it copy-on-write",
                        stored->big_endian ? "big-endian" : "to be aligned");
    size_t path_bytes = strlen(reader->path) + 1;
    copy_to_be *self = malloc(sizeof *self + path_bytes);
    if (!self)
        return tdi_no_memory();
    int64_t bytes = stored->full_size - stored->skip;
    *self = (copy_to_be){.storage = {.fd = -1, .size = bytes, .ops = &ops, .refs = 1},
                         .stored = *stored,
                         .word_bytes = word_bytes,
                         .spills = tdi_spills(reader, bytes)};
    memcpy(self->path, reader->path, path_bytes);
    tdi_storage_retain(stored->file);
    tdi_reader_adopt(reader, &self->storage);
    *out = &self->storage;
    return TDICT_OK;
}

tdict_status tdi_stored_leaf(tdi_reader *reader, const tdi_stored *stored, tdi_leaf *leaf,
                             tdi_storage **held)
{
    int64_t item_bytes = tdi_item_size(leaf->dtype), start = stored->offset + stored->skip;
    int64_t word_bytes = tdi_word_size(leaf->dtype);
    int64_t bytes = tdi_numel(tdi_leaf_shape(leaf)) * item_bytes;
    if (stored->full_size - stored->skip != bytes)
        return tdi_wrong_size(stored->full_size - stored->skip, leaf);
    if (reader->opts.flags & TDICT_VERIFY)
        TDI_TRY(verify_in_place(stored));
    bool as_it_is = !stored->deflated && !(stored->big_endian && word_bytes > 1) &&
                    !(start % word_bytes && (reader->opts.flags & TDICT_ALIGN));
    if (as_it_is || !bytes)
        *held = tdi_storage_retain(stored->file);
    else
        TDI_TRY(promise_copy(reader, stored, word_bytes, held));
    leaf->storage = *held;
    leaf->base = (*held)->base;
    leaf->offset = as_it_is ? start : 0;
    return TDICT_OK;
}

tdict_status tdi_add_stored(tdi_reader *reader, tdict *td, tdi_name key, const tdi_stored *stored,
                            tdi_leaf *leaf)
{
    TDI_AUTO_STORAGE tdi_storage *held = NULL;
    TDI_TRY(tdi_stored_leaf(reader, stored, leaf, &held));
    return tdi_add_leaf(td, key, leaf);
}
