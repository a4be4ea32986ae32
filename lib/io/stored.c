#include "io/stored.h"

#include "base/crc32.h"
#include "base/quota.h"
#include "dict/write/txn.h"
#include "io/codec/decompress.h"
#include "storage/paging.h"

#include <inttypes.h>

enum { STEP_BYTES = 16 << 20, SMALLEST_SPILL = 64 << 10 };

typedef struct lazy_copy {
    tdi_storage storage;
    tdi_stored stored;
    int64_t word_bytes; /* that big-endian data is swapped in */
    tdi_leaf *field; /* if not NULL, what to gather from `stored.file`, which may be a copy too */
    bool spills;
    char path[];
} lazy_copy;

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

tdict_status tdi_stored_verify(const tdi_reader *reader, const tdi_stored *stored)
{
    if (!(reader->opts.flags & TDICT_VERIFY) || !stored->has_crc || stored->method)
        return TDICT_OK;
    uint32_t crc = 0;
    for (int64_t done = 0, step; done < stored->size; done += step) {
        char *from = stored->file->base + stored->offset + done;
        step = TDI_MIN(stored->size - done, STEP_BYTES);
        crc = tdi_crc32(crc, from, (size_t)step);
        tdi_evict_range(stored->file, from, step);
    }
    return check_crc(stored, crc);
}

tdict_status tdi_stored_read(const tdi_stored *stored, int64_t size, tdi_buffer *out)
{
    char *room = tdi_buffer_extend(out, (size_t)size);
    if (!room)
        return tdi_no_memory();
    const char *source = stored->file->base + stored->offset;
    TDI_DECODER(decoder);
    if (stored->method) {
        TDI_TRY(tdi_decoder_new(stored->method, source, stored->size, size, &decoder));
        TDI_TRY(tdi_decode_bytes(decoder, room, size));
    } else {
        memcpy(room, source, (size_t)size);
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
    TDI_CLEANUP(tdi_copy_queue_free) tdi_copy_queue queue;
    tdi_copy_queue_init(&queue);
    TDI_TRY(tdi_copy_queue_add_run(&queue, dst, 0, src, 0, size));
    tdi_copy_queue_run_on_host(&queue);
    return TDICT_OK;
}

/* Bytes around the leaf count only for the checksum. */
static tdict_status pass_over(tdi_decoder *decoder, int64_t size, uint32_t *crc)
{
    char bytes[4096];
    for (int64_t step; size; size -= step) {
        step = TDI_MIN(size, (int64_t)sizeof bytes);
        TDI_TRY(tdi_decode_bytes(decoder, bytes, step));
        *crc = tdi_crc32(*crc, bytes, (size_t)step);
    }
    return TDICT_OK;
}

static tdict_status fill_copy(const lazy_copy *self, tdi_storage *copy)
{
    const tdi_stored *stored = &self->stored;
    char *source = stored->file->base + stored->offset;
    uint32_t crc = 0;
    TDI_DECODER(decoder);
    if (stored->method) {
        TDI_TRY(tdi_decoder_new(stored->method, source, stored->size, stored->full_size, &decoder));
        TDI_TRY(pass_over(decoder, stored->skip, &crc));
    }
    for (int64_t done = 0, step; done < self->storage.size; done += step) {
        char *to = copy->base + done;
        step = TDI_MIN(self->storage.size - done, STEP_BYTES);
        int64_t from = decoder ? tdi_decoder_consumed(decoder) : stored->skip + done;
        TDI_TRY(decoder ? tdi_decode_bytes(decoder, to, step)
                        : copy_bytes(to, source + from, step));
        if (decoder)
            crc = tdi_crc32(crc, to, (size_t)step);
        if (stored->big_endian)
            swap_bytes(to, step, self->word_bytes);
        tdi_evict_range(stored->file, source + from,
                        decoder ? tdi_decoder_consumed(decoder) - from : step);
        tdi_evict_range(copy, to, step);
    }
    if (!decoder)
        return TDICT_OK;
    TDI_TRY(pass_over(decoder, stored->tail, &crc));
    return check_crc(stored, crc);
}

static tdict_status gather_field(const lazy_copy *self, tdi_storage *copy)
{
    tdi_leaf from = *self->field, to;
    TDI_TRY(tdi_stored_load(self->stored.file));
    from.storage = tdi_storage_if_loaded(self->stored.file);
    from.base = from.storage->base;
    tdi_leaf_row_major(copy, from.dtype, tdi_leaf_shape(&from), &to);
    TDI_TRY(tdi_copy_leaf(&to, &from));
    if (self->stored.big_endian)
        swap_bytes(copy->base, self->storage.size, self->word_bytes);
    return TDICT_OK;
}

tdict_status tdi_stored_load(tdi_storage *storage)
{
    if (tdi_storage_if_loaded(storage))
        return TDICT_OK;
    const lazy_copy *self = (lazy_copy *)storage;
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    TDI_TRY(tdi_expansion_new(storage->size, self->spills, &copy));
    TDI_TRY((self->field ? gather_field : fill_copy)(self, copy));
    copy->backing = storage->backing;
    copy->read_only = storage->read_only;
    copy->shares_writes = storage->shares_writes;
    tdi_storage_set_loaded(storage, TDI_TAKE(copy));
    return TDICT_OK;
}

static tdict_status load(tdi_storage *storage)
{
    return tdi_in_file(tdi_stored_load(storage), ((lazy_copy *)storage)->path);
}

static void destroy(tdi_storage *storage)
{
    lazy_copy *self = (lazy_copy *)storage;
    tdi_storage_drop(storage->loaded, 1);
    tdi_storage_drop(self->stored.file, 1);
    free(self->field);
    free(self);
}

static const tdi_storage_ops ops = {.destroy = destroy, .load = load};

tdict_status tdi_expand_if_compressed(void *unused, tdi_storage *storage)
{
    if (storage->ops != &ops)
        return TDICT_OK;
    const tdi_stored *stored = &((lazy_copy *)storage)->stored;
    return stored->method ? load(storage) : tdi_expand_if_compressed(unused, stored->file);
}

static tdict_status new_lazy_copy(tdi_reader *reader, const tdi_stored *stored,
                                  const tdi_leaf *leaf, tdi_storage **out)
{
    if (reader->opts.access == TDICT_READ_WRITE)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "the data is %s, so writes could not reach the file; open it copy-on-write",
                        stored->big_endian ? "big-endian" : "to be aligned");
    size_t path_bytes = strlen(reader->path) + 1;
    lazy_copy *self = malloc(sizeof *self + path_bytes);
    if (!self)
        return tdi_no_memory();
    int64_t bytes = tdi_leaf_bytes(leaf);
    *self = (lazy_copy){.storage = {.fd = -1, .size = bytes, .ops = &ops, .refs = 1},
                        .stored = *stored,
                        .word_bytes = tdi_word_size(leaf->dtype),
                        .spills = tdi_spills(reader, bytes)};
    memcpy(self->path, reader->path, path_bytes);
    tdi_storage_retain(stored->file);
    tdi_reader_adopt(reader, &self->storage);
    *out = &self->storage;
    return TDICT_OK;
}

static bool is_usable(const tdi_reader *reader, tdict_dtype dtype, bool big_endian, int64_t start)
{
    int64_t word_bytes = tdi_word_size(dtype);
    return !(big_endian && word_bytes > 1) &&
           !(start % word_bytes && (reader->opts.flags & TDICT_ALIGN));
}

tdict_status tdi_stored_leaf(tdi_reader *reader, const tdi_stored *stored, tdi_leaf *leaf,
                             tdi_storage **held)
{
    int64_t start = stored->offset + stored->skip;
    int64_t bytes = stored->full_size - stored->skip - stored->tail;
    if (bytes != tdi_leaf_bytes(leaf))
        return tdi_wrong_size(bytes, leaf);
    TDI_TRY(tdi_stored_verify(reader, stored));
    bool as_it_is = !stored->method && is_usable(reader, leaf->dtype, stored->big_endian, start);
    if (as_it_is || !bytes)
        *held = tdi_storage_retain(stored->file);
    else
        TDI_TRY(new_lazy_copy(reader, stored, leaf, held));
    leaf->storage = *held;
    leaf->base = (*held)->base;
    leaf->offset = as_it_is ? start : 0;
    return TDICT_OK;
}

tdict_status tdi_stored_field(tdi_reader *reader, bool big_endian, tdi_leaf *leaf,
                              tdi_storage **held)
{
    /* Callers of the library count strides in elements. */
    bool as_it_is = is_usable(reader, leaf->dtype, big_endian, leaf->offset);
    for (int d = 0; d < leaf->rank; d++)
        as_it_is &= leaf->stride[d] % tdi_item_size(leaf->dtype) == 0;
    if (as_it_is)
        return TDICT_OK;
    const tdi_leaf field = *leaf;
    if (!tdi_leaf_bytes(leaf)) {
        tdi_leaf_row_major(field.storage, field.dtype, tdi_leaf_shape(&field), leaf);
        return TDICT_OK;
    }
    TDI_TRY(new_lazy_copy(reader, &(tdi_stored){.file = field.storage, .big_endian = big_endian},
                          leaf, held));
    lazy_copy *self = (lazy_copy *)*held;
    if (!(self->field = malloc(sizeof field)))
        return tdi_no_memory();
    *self->field = field;
    tdi_leaf_row_major(*held, field.dtype, tdi_leaf_shape(&field), leaf);
    return TDICT_OK;
}

tdict_status tdi_add_stored(tdi_reader *reader, tdict *td, tdi_name key, const tdi_stored *stored,
                            tdi_leaf *leaf)
{
    TDI_AUTO_STORAGE tdi_storage *held = NULL;
    TDI_TRY(tdi_stored_leaf(reader, stored, leaf, &held));
    return tdi_add_leaf(td, key, leaf);
}
