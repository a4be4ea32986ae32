/* Finding the ops of a queue that touch the same bytes. Extents are judged by their ends, so
 * interleaved strides count as overlap: that costs a temporary, never a wrong result. */
#ifndef TDI_KERNEL_COPY_OVERLAP_H
#define TDI_KERNEL_COPY_OVERLAP_H

#include "kernel/copy/queue.h"

/* A quick test that most queues pass: true if certainly no source overlaps a destination. */
bool tdi_sources_are_apart(const tdi_copy_queue *queue);

/* Set `hit[i]` for each op whose source overlaps some destination. */
tdict_status tdi_find_overlaps(const tdi_copy_queue *queue, bool *hit);

/* True if certainly no two ops write the same byte. */
bool tdi_destinations_are_apart(const tdi_copy_queue *queue);

#endif
