/* Collecting a queue. kernel/copy/engine.c runs it. */
#include "kernel/copy/queue.h"

#include "base/shape.h"

#include <string.h>

enum { SCRATCH_BLOCK_BYTES = 32 << 10, SCRATCH_ALIGNMENT = 16 };

struct tdi_scratch_block {
    struct tdi_scratch_block *next;
    _Alignas(SCRATCH_ALIGNMENT) char data[];
};

void tdi_copy_queue_free_overflow(tdi_copy_queue *queue)
{
    if (queue->ops != queue->first_ops)
        free(queue->ops);
    while (queue->blocks) {
        struct tdi_scratch_block *block = queue->blocks;
        queue->blocks = block->next;
        free(block);
    }
}

void *tdi_copy_queue_scratch(tdi_copy_queue *queue, size_t size)
{
    size = TDI_ROUND_UP(size, SCRATCH_ALIGNMENT);
    if (size > (size_t)(queue->scratch_end - queue->scratch)) {
        size_t room = TDI_MAX(size, SCRATCH_BLOCK_BYTES);
        struct tdi_scratch_block *block = malloc(sizeof *block + room);
        if (!block)
            return NULL;
        block->next = queue->blocks;
        queue->blocks = block;
        queue->scratch = block->data;
        queue->scratch_end = block->data + room;
    }
    queue->scratch += size;
    return queue->scratch - size;
}

tdict_status tdi_copy_queue_grow(tdi_copy_queue *queue)
{
    bool first = queue->ops == queue->first_ops;
    size_t capacity = queue->capacity * (first ? 16 : 2);
    tdi_op *ops = realloc(first ? NULL : queue->ops, capacity * sizeof *ops);
    if (!ops)
        return tdi_no_memory();
    if (first)
        memcpy(ops, queue->first_ops, sizeof queue->first_ops);
    queue->ops = ops;
    queue->capacity = capacity;
    return TDICT_OK;
}

tdict_status tdi_copy_queue_add_job(tdi_copy_queue *queue, tdi_job *job)
{
    int64_t bytes = tdi_item_size(job->side[TDI_DST].dtype);
    for (int d = 0; d < job->rank; d++)
        if (__builtin_mul_overflow(bytes, job->dim[d].size, &bytes) || bytes > TDI_MAX_BYTES)
            return tdi_fail(TDICT_E_LIMIT, "the leaf is too large to address");
    if (!bytes)
        return TDICT_OK;
    tdi_job_simplify(job);
    if (queue->count == queue->capacity)
        TDI_TRY(tdi_copy_queue_grow(queue));
    queue->aliases |= job->side[TDI_DST].alias | job->side[TDI_SRC].alias;
    queue->ops[queue->count++] = (tdi_op){.bytes = bytes, .job = job};
    return TDICT_OK;
}
