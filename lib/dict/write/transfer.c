/* Copies that are left running on a stream. */
#include "base/wait.h"
#include "dict/backing/backing.h"
#include "dict/copy/skeleton.h"
#include "dict/tensor/tensor.h"
#include "dict/write/queued.h"
#include "kernel/gpu/faults.h"
#include "storage/device/event.h"

#include <pthread.h>

tdict_status tdict_transfer_precede(const tdict_transfer *transfer, void *stream)
{
    TDI_REQUIRE(transfer);
    if (!transfer->handle)
        return TDICT_OK;
    TDI_GPU_SCOPE(scope);
    TDI_TRY(tdi_gpu_enter(&scope, transfer->gpu));
    if (tdi_stream_is_capturing(transfer->gpu, stream)) /* a graph depends on nothing outside it */
        return tdi_event_wait(transfer);
    return TDI_CUDA(cuStreamWaitEvent, stream, transfer->handle, 0);
}

/* Where the last use of a storage is recorded. Memory that was wrapped twice has two storages, so
 * borrowed memory is hashed by its allocation. A collision only costs a needless wait. */
static tdi_event **last_use_of(tdi_storage *storage)
{
    static tdi_event *of_borrowed[1024];
    TDI_GPU_SCOPE(scope);
    if (!storage->borrowed || tdi_gpu_enter(&scope, storage->device.index))
        return &storage->last_use;
    uint64_t end = (uintptr_t)storage->base + (uint64_t)tdi_gpu_reach(storage->base, NULL);
    return &of_borrowed[(end * 0x9E3779B97F4A7C15u >> 40) % TDI_COUNT(of_borrowed)];
}

static tdict_status follow_last_use(void *stream, tdi_storage *storage)
{
    if (storage->device.type != TDICT_CUDA)
        return TDICT_OK;
    TDI_TRY(tdi_gpu_check(storage->device.index));
    TDI_AUTO_EVENT tdi_event *last_use = tdi_last_use(last_use_of(storage));
    return last_use ? tdict_transfer_precede(last_use, stream) : TDICT_OK;
}

static tdict_status follow_both(const tdict *dst, const tdict *src, void *stream)
{
    TDI_TRY(tdi_each_storage(dst, follow_last_use, stream));
    return tdi_each_storage(src, follow_last_use, stream);
}

tdict_status tdict_tensor_ready_on(const tdict_tensor *tensor, void *stream)
{
    TDI_REQUIRE(tensor);
    return follow_last_use(stream, tdi_storage_of_tensor(tensor));
}

typedef struct async_copy {
    tdi_async async;
    tdi_event *done;
    /* For host memory. Transfers on it are not ordered, so its last use is the end of them all. */
    tdi_event *all_done;
} async_copy;

static tdict_status record_use(void *context, tdi_storage *storage)
{
    async_copy *self = context;
    if (storage->device.type == TDICT_CUDA) {
        tdi_set_last_use(last_use_of(storage), self->done);
        if (storage->borrowed)
            tdi_set_last_use(&storage->last_use, self->done);
    } else if (self->async.uses_host) {
        self->all_done = self->all_done ? self->all_done : tdi_event_join(self->done);
        tdi_set_last_use(&storage->last_use, self->all_done);
    }
    return TDICT_OK;
}

/* Another thread may have begun to read the same memory meanwhile. The event that replaces that
 * thread's must come after its read too. No forked child gets here, so none can find the mutex
 * taken. */
static tdict_status mark_end(async_copy *self, const tdict *dst, const tdict *src)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    tdict_status followed = follow_both(dst, src, self->async.stream),
                 recorded = tdi_event_record(self->done, self->async.gpu, self->async.stream);
    (void)tdi_each_storage(dst, record_use, self);
    (void)tdi_each_storage(src, record_use, self);
    pthread_mutex_unlock(&mutex);
    tdict_transfer_release(self->all_done);
    return recorded ? recorded : followed;
}

/* For a stream whose GPU is not known. */
static tdict_status refuse_capture(void *stream, const char *what)
{
    for (int gpu = 0; stream && gpu < tdi_gpus_started(); gpu++)
        if (tdi_gpu_is_active(gpu))
            return tdi_refuse_capture(gpu, stream, what);
    return TDICT_OK;
}

static tdict_status commit_async(tdi_txn *txn, tdi_async *async)
{
    txn->queue.async = async;
    tdict_status status = tdi_txn_commit(txn);
    txn->queue.async = NULL;
    return status;
}

tdict_status tdi_txn_commit_queued(tdi_txn *txn, void *stream)
{
    tdi_async async = {.stream = stream, .gpu = TDI_NO_GPU};
    TDI_TRY(commit_async(txn, &async));
    return async.uses_host ? TDI_CUDA(cuStreamSynchronize, stream) : TDICT_OK;
}

tdict_status tdi_txn_commit_on(tdi_txn *txn, const tdict *dst, const tdict *src, void *stream,
                               tdict_transfer **transfer)
{
    TDI_AUTO_EVENT tdi_event *done = NULL;
    TDI_TRY(tdi_event_new(&done));
    async_copy self = {.async = {.stream = stream, .gpu = TDI_NO_GPU}, .done = done};
    TDI_TRY(follow_both(dst, src, stream));
    if (txn->text && txn->queue.aliases & TDI_GPU_BITS)
        TDI_TRY(refuse_capture(stream, "non-tensor entries, which the host copies"));
    TDI_TRY(commit_async(txn, &self.async));
    if (self.async.gpu != TDI_NO_GPU && !tdi_stream_is_capturing(self.async.gpu, stream))
        TDI_TRY(mark_end(&self, dst, src));
    if (transfer)
        *transfer = TDI_TAKE(done);
    return TDICT_OK;
}

static tdict_status start_copy(const tdict *dst, const tdict *src, bool skip_missing, void *stream,
                               tdict_transfer **transfer)
{
    TDI_TXN(txn);
    txn.skip_missing = skip_missing;
    TDI_TRY(tdi_txn_copy(&txn, dst, NULL, src, NULL));
    TDI_TRY(tdi_txn_commit_on(&txn, dst, src, stream, transfer));
    if (transfer)
        (*transfer)->is_copy = true;
    return TDICT_OK;
}

tdict_status tdict_copy_async_(tdict *td, const tdict *src, void *stream, tdict_transfer **transfer)
{
    if (transfer)
        *transfer = NULL;
    TDI_REQUIRE(td);
    TDI_REQUIRE(src);
    return start_copy(td, src, false, stream, transfer);
}

tdict_status tdict_clone_async(const tdict *td, const tdict_place *place, void *stream, tdict **out,
                               tdict_transfer **transfer)
{
    if (transfer)
        *transfer = NULL;
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    tdict_place where;
    TDI_TRY(tdi_place_read(place, &where));
    if (tdi_is_mapped(where.backing))
        return tdi_fail(TDICT_E_ARG, "others could open a segment or file before the copy has "
                                     "ended; make the dict first, and use tdict_copy_async_()");
    TDI_AUTO_DICT tdict *made = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_skeleton_new(td, NULL, &(tdi_skeleton_opts){.keeps_attributes = true}, &made));
    TDI_TRY(refuse_capture(stream, "an allocation; copy into a dict that exists"));
    TDI_TRY(tdi_arena_new(made, TDI_PLACE_BESIDE(td, place), false, &arena));
    TDI_TRY(start_copy(made, td, true, stream, transfer));
    *out = TDI_TAKE(made);
    return TDICT_OK;
}

/* The driver's own wait knows neither timeouts nor interruption. */
tdict_status tdict_transfer_wait(const tdict_transfer *transfer, double timeout)
{
    enum { SPUN_NANOSECONDS = 1000000 };
    TDI_REQUIRE(transfer);
    if (transfer->handle)
        TDI_TRY(tdi_gpu_check(transfer->gpu));
    tdi_waiter waiter = {.timeout = timeout};
    for (int64_t start = tdi_now(), until; !tdi_event_has_passed(transfer); waiter.nap = 0) {
        bool spins = tdi_now() - start < SPUN_NANOSECONDS;
        TDI_TRY(
            tdi_waiting_for(spins ? tdi_waiter_check(&waiter, &until) : tdi_waiter_backoff(&waiter),
                            "a copy on cuda:%d", transfer->gpu));
    }
    TDI_TRY(tdi_event_wait(transfer));
    return transfer->handle && !transfer->is_copy ? tdi_gpu_take_fault(transfer->gpu, NULL)
                                                  : TDICT_OK;
}

tdict_status tdict_stream_wait(tdict_device device, void *stream, double timeout)
{
    TDI_TRY(tdi_device_check(device));
    if (device.type != TDICT_CUDA)
        return TDICT_OK;
    TDI_AUTO_EVENT tdi_event *end = NULL;
    TDI_TRY(tdi_refuse_capture(device.index, stream, "a wait for its stream"));
    TDI_TRY(tdi_event_new(&end));
    TDI_TRY(tdi_event_record(end, device.index, stream));
    return tdict_transfer_wait(end, timeout);
}

tdict_status tdict_stream_new(tdict_device device, void **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_device_check(device));
    if (device.type != TDICT_CUDA)
        return TDICT_OK;
    TDI_GPU_SCOPE(scope);
    TDI_TRY(tdi_gpu_enter(&scope, device.index));
    return TDI_CUDA(cuStreamCreate, out, TDI_CU_STREAM_NON_BLOCKING);
}

void tdict_stream_release(void *stream)
{
    if (stream && tdi_gpus_started())
        tdi_cuda.cuStreamDestroy(stream);
}
