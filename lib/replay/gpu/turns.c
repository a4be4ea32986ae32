/* Ordering the calls of a buffer on a GPU, whatever their threads and streams.
 *
 * A graph is launched without the library, so it cannot be made to wait. Once one has been
 * captured, each turn counts itself in and out on the GPU, and two at once are a fault. */
#include "kernel/gpu/faults.h"
#include "replay/gpu/gpu.h"
#include "storage/device/blocks.h"

enum { LEAST_SCRATCH = 1 << 16 };

static tdict_status count_users(const tdi_gpu_replay *self, int64_t change)
{
    const tdi_users_job job = {1, self->users, change, self->overlap};
    return TDI_TURN_LAUNCH(self, count_users, &job);
}

/* A handle may have been given to a new stream since, so its value says nothing. */
static tdict_status follow_last_turn(const tdi_turn *turn)
{
    const tdi_gpu_replay *self = turn->of;
    if (turn->waits)
        return tdi_gpu_wait(self->gpu);
    if (!turn->is_captured)
        return TDI_CUDA(cuStreamWaitEvent, self->stream, self->turn_ended, 0);
    return self->is_in_graph ? TDICT_OK : TDI_CUDA(cuEventSynchronize, self->turn_ended);
}

tdict_status tdi_gpu_turn_begin(tdi_turn *turn, const tdict_replay *ring, const tdi_stream *stream)
{
    tdi_gpu_replay *self = ring->gpu;
    TDI_TRY(tdi_gpu_enter(&turn->scope, self->gpu));
    pthread_mutex_lock(&self->mutex);
    self->stream = stream ? stream->handle : NULL;
    turn->of = self;
    turn->waits = !stream;
    turn->is_captured = tdi_stream_is_capturing(self->gpu, self->stream);
    TDI_TRY(follow_last_turn(turn));
    TDI_TRY(tdi_gpu_take_fault(self->gpu, self));
    self->is_in_graph |= turn->is_captured;
    if (self->is_in_graph)
        TDI_TRY(count_users(self, 1));
    turn->is_counted = self->is_in_graph;
    return TDICT_OK;
}

void tdi_gpu_turn_end(tdi_turn *turn)
{
    tdi_gpu_replay *self = turn->of;
    if (turn->is_counted)
        (void)count_users(self, -1);
    if (!turn->is_captured &&
        (turn->waits || tdi_cuda.cuEventRecord(self->turn_ended, self->stream)))
        tdi_cuda.cuStreamSynchronize(self->stream);
    pthread_mutex_unlock(&self->mutex);
    tdi_gpu_leave(&turn->scope);
}

tdict_status tdi_follow_transfers(const tdict *td, void *stream)
{
    TDI_TXN(nothing);
    return tdi_txn_commit_on(&nothing, td, td, stream, NULL);
}

tdict_status tdi_turn_wait(const tdi_gpu_replay *self)
{
    TDI_TRY(TDI_CUDA(cuStreamSynchronize, self->stream));
    return tdi_gpu_take_fault(self->gpu, self);
}

tdict_status tdi_turn_upload(const tdi_gpu_replay *self, tdi_txn *txn, void *dst, const void *src,
                             int64_t bytes)
{
    return tdi_copy_queue_add_run(&txn->queue, dst, tdi_gpu_alias(self->gpu), src, 0, bytes);
}

tdict_status tdi_turn_copy(const tdi_gpu_replay *self, void *dst, const void *src, int64_t bytes)
{
    if (!dst || !bytes)
        return TDICT_OK;
    TDI_TRY(TDI_CUDA(cuMemcpyAsync, dst, src, (size_t)bytes, self->stream));
    return TDI_CUDA(cuStreamSynchronize, self->stream);
}

tdict_status tdi_turn_scratch(tdi_gpu_replay *self, int64_t bytes, tdi_storage **out)
{
    tdi_storage **all = (tdi_storage **)self->scratch.data;
    size_t count = TDI_ITEMS(&self->scratch, tdi_storage *);
    int64_t size = count ? all[count - 1]->size : 0;
    if (count && size >= bytes)
        return *out = all[count - 1], TDICT_OK;
    TDI_AUTO_STORAGE tdi_storage *larger = NULL;
    TDI_TRY(tdi_scratch_block_new(TDICT_CUDA_DEVICE(self->gpu),
                                  TDI_MAX(TDI_MAX(bytes, 2 * size), LEAST_SCRATCH), &larger));
    tdi_storage **last = all + count - !!count;
    if (count && !self->is_in_graph)
        tdi_storage_drop(*last, 1);
    else if (!(last = tdi_buffer_extend(&self->scratch, sizeof(tdi_storage *))))
        return self->scratch.failed = false, tdi_no_memory();
    *out = *last = TDI_TAKE(larger);
    return TDICT_OK;
}
