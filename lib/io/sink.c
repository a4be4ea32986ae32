#include "io/sink.h"

#include "dict/write/txn.h"
#include "io/fs.h"
#include "storage/mapping.h"
#include "storage/paging.h"

enum { PIECE_BYTES = 16 << 20, BUFFER_BYTES = 256 << 10, SENT_AT_ONCE = 4 << 20 };

tdict_status tdi_put_zeros(tdi_sink *sink, int64_t size)
{
    static const char zeros[4096];
    for (; size > 0; size -= (int64_t)sizeof zeros)
        TDI_TRY(tdi_put(sink, zeros, TDI_MIN(size, (int64_t)sizeof zeros)));
    return TDICT_OK;
}

static void count_bytes(tdi_progress *progress, int64_t bytes)
{
    if (!progress || !progress->opts->progress)
        return;
    progress->done += bytes;
    if (progress->done - progress->reported >= SENT_AT_ONCE && progress->done < progress->total)
        progress->opts->progress(progress->reported = progress->done, progress->total,
                                 progress->opts->context);
}

static tdict_status put_piece(tdi_sink *sink, const tdi_leaf *piece, int64_t bytes,
                              tdi_storage **scratch)
{
    char *data = piece->base + piece->offset;
    bool in_place = tdi_leaf_is_row_major(piece) && piece->device.type != TDICT_CUDA;
    if (!in_place) {
        tdi_leaf copy;
        TDI_TRY(tdi_copy_to_heap(piece, scratch, &copy));
        data = copy.base;
    }
    TDI_TRY(sink->put(sink, data, bytes, piece->rank ? bytes / piece->size[0] : bytes));
    if (piece->read_only && in_place)
        tdi_evict_range(piece->storage, data, bytes);
    count_bytes(sink->progress, bytes);
    return TDICT_OK;
}

/* The first piece is the largest, so its staging memory serves the others. */
static tdict_status put_pieces(tdi_sink *sink, const tdi_leaf *leaf, tdi_storage **scratch)
{
    int64_t bytes = tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype);
    if (bytes <= PIECE_BYTES)
        return bytes ? put_piece(sink, leaf, bytes, scratch) : TDICT_OK;
    int64_t rows = PIECE_BYTES / (bytes / leaf->size[0]);
    for (int64_t first = 0; first < leaf->size[0]; first += TDI_MAX(rows, 1)) {
        tdi_leaf piece = *leaf;
        if (rows)
            tdi_leaf_narrow(&piece, 0, first, TDI_MIN(rows, leaf->size[0] - first));
        else
            tdi_leaf_select(&piece, 0, first);
        TDI_TRY(put_pieces(sink, &piece, scratch));
    }
    return TDICT_OK;
}

tdict_status tdi_put_leaf(tdi_sink *sink, const tdi_leaf *leaf)
{
    TDI_AUTO_STORAGE tdi_storage *scratch = NULL;
    return put_pieces(sink, leaf, &scratch);
}

tdict_status tdi_put_item(tdi_sink *sink, const tdi_item *item)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_item_leaf(item, &leaf));
    return tdi_put_leaf(sink, &leaf);
}

/* The disk is set to work as the data comes, so that the final fsync() has little left to do. */
static tdict_status write_through(tdi_file_sink *self, const char *data, int64_t size)
{
    if (self->written + size > self->reserved)
        TDI_TRY(tdi_check_file_size(self->written + size));
    for (int64_t step; size; data += step, size -= step) {
        step = TDI_MIN(size, SENT_AT_ONCE);
        TDI_TRY(tdi_write_exactly(self->fd, data, step, self->written));
        self->written += step;
        int64_t whole_steps = self->written / SENT_AT_ONCE * SENT_AT_ONCE;
        if (whole_steps > self->sent_to_disk)
            tdi_start_writeback(self->fd, self->sent_to_disk, whole_steps - self->sent_to_disk);
        self->sent_to_disk = whole_steps;
    }
    return TDICT_OK;
}

tdict_status tdi_file_sink_flush(tdi_file_sink *self)
{
    TDI_TRY(write_through(self, self->buffered.data, (int64_t)self->buffered.size));
    tdi_buffer_truncate(&self->buffered, 0);
    return TDICT_OK;
}

static tdict_status put_in_file(tdi_sink *sink, const char *data, int64_t size, int64_t row_bytes)
{
    (void)row_bytes;
    tdi_file_sink *self = (tdi_file_sink *)sink;
    if ((int64_t)self->buffered.size + size > BUFFER_BYTES)
        TDI_TRY(tdi_file_sink_flush(self));
    if (size > BUFFER_BYTES)
        return write_through(self, data, size);
    tdi_buffer_append(&self->buffered, data, (size_t)size);
    return tdi_buffer_status(&self->buffered);
}

void tdi_file_sink_begin(tdi_file_sink *self, int fd, tdi_progress *progress)
{
    tdi_buffer_truncate(&self->buffered, 0);
    *self = (tdi_file_sink){.sink = {put_in_file, progress}, .fd = fd, .buffered = self->buffered};
}

tdict_status tdi_file_sink_reserve(tdi_file_sink *self, int64_t size)
{
    self->reserved = size;
    return tdi_reserve_to_stream(self->fd, size);
}

void tdi_file_sink_free(tdi_file_sink *self)
{
    tdi_buffer_free(&self->buffered);
}
