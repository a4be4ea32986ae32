#include "storage/device/event.h"

#include "base/fork_generation.h"
#include "storage/device/budget.h"

static bool is_live(const tdi_event *event)
{
    return event->handle && event->generation == tdi_fork_generation();
}

tdict_status tdi_event_new(tdi_event **out)
{
    if (!(*out = malloc(sizeof **out)))
        return tdi_no_memory();
    **out = (tdi_event){.refs = 1, .generation = tdi_fork_generation()};
    return TDICT_OK;
}

void tdict_transfer_release(tdict_transfer *transfer)
{
    if (!transfer || !tdi_ref_drop(&transfer->refs, 1))
        return;
    if (is_live(transfer))
        tdi_cuda.cuEventDestroy(transfer->handle);
    tdict_transfer_release(transfer->next);
    free(transfer);
}

static bool make_handle(tdi_event *event, int gpu)
{
    event->gpu = gpu;
    return event->handle || !tdi_cuda.cuEventCreate(&event->handle, TDI_CU_EVENT_UNTIMED);
}

tdict_status tdi_event_record(tdi_event *event, int gpu, void *stream)
{
    TDI_GPU_SCOPE(scope);
    TDI_TRY(tdi_gpu_enter(&scope, gpu));
    if (make_handle(event, gpu) && !tdi_cuda.cuEventRecord(event->handle, stream))
        return TDICT_OK;
    return TDI_CUDA(cuStreamSynchronize, stream);
}

static tdi_event *fence_one(int gpu)
{
    TDI_GPU_SCOPE(scope);
    TDI_AUTO_EVENT tdi_event *event = NULL;
    if (tdi_gpu_enter(&scope, gpu))
        return NULL;
    if (tdi_cuda.cuCtxRecordEvent && !tdi_event_new(&event) && make_handle(event, gpu) &&
        !tdi_cuda.cuCtxRecordEvent(scope.context, event->handle))
        return TDI_TAKE(event);
    tdi_cuda.cuCtxSynchronize();
    return NULL;
}

tdi_event *tdi_fence(int gpu)
{
    tdi_event *all = NULL;
    for (int each = 0, count = tdi_gpus_started(); each < count; each++) {
        bool wanted = gpu == TDI_NO_GPU ? tdi_gpu_is_active(each) : each == gpu;
        tdi_event *one = wanted ? fence_one(each) : NULL;
        if (one) {
            one->next = all;
            all = one;
        }
    }
    return all;
}

/* A stream that only waits keeps the record. It stays for good. */
tdi_event *tdi_event_join(const tdi_event *event)
{
    static void *stream;
    static int gpu;
    TDI_GPU_SCOPE(scope);
    TDI_AUTO_EVENT tdi_event *joined = NULL;
    if (!is_live(event))
        return NULL;
    gpu = stream ? gpu : event->gpu;
    if (!tdi_gpu_enter(&scope, gpu) && !tdi_event_new(&joined) &&
        (stream || !tdi_cuda.cuStreamCreate(&stream, TDI_CU_STREAM_NON_BLOCKING)) &&
        !tdi_cuda.cuStreamWaitEvent(stream, event->handle, 0) &&
        !tdi_event_record(joined, gpu, stream))
        return TDI_TAKE(joined);
    (void)tdi_event_wait(event);
    return NULL;
}

bool tdi_event_has_passed(const tdi_event *event)
{
    TDI_GPU_SCOPE(scope);
    for (; event; event = event->next)
        if (is_live(event) && !tdi_gpu_enter(&scope, event->gpu) &&
            tdi_cuda.cuEventQuery(event->handle) == TDI_CU_NOT_READY)
            return false;
    return true;
}

tdict_status tdi_event_wait(const tdi_event *event)
{
    TDI_GPU_SCOPE(scope);
    for (; event; event = event->next)
        if (is_live(event)) {
            TDI_TRY(tdi_gpu_enter(&scope, event->gpu));
            TDI_TRY(TDI_CUDA(cuEventSynchronize, event->handle));
        }
    return TDICT_OK;
}

tdi_event *tdi_last_use(tdi_event *const *last_use)
{
    tdi_lock_accounts();
    tdi_event *event = *last_use;
    if (event)
        tdi_ref_add(&event->refs, 1);
    tdi_unlock_accounts();
    return event;
}

void tdi_set_last_use(tdi_event **last_use, tdi_event *event)
{
    if (event)
        tdi_ref_add(&event->refs, 1);
    tdi_lock_accounts();
    TDI_SWAP(*last_use, event);
    tdi_unlock_accounts();
    tdict_transfer_release(event);
}
