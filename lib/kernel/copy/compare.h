/* Comparing the two sides of a job instead of copying. */
#ifndef TDI_KERNEL_COPY_COMPARE_H
#define TDI_KERNEL_COPY_COMPARE_H

#include "kernel/copy/job.h"

#include <tdict/inspect.h>

/* Whether the two sides of a simplified job agree. The source is the reference for `rtol`. */
bool tdi_job_sides_agree(const tdi_job *job, const tdict_tolerance *tolerance);

#endif
