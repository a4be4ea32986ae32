/* The GPU's kernels. After changing them, or a header that they use, run make-ptx. */
#include <stdint.h>
#include <string.h>
#include <tdict/types.h>

#define memcpy __builtin_memcpy
#pragma clang force_cuda_host_device begin
#include "kernel/gpu/copy_step.h"
#include "kernel/train/bag_step.h"
#pragma clang force_cuda_host_device end

#define KERNEL(name, Job, ...)                                                                     \
    extern "C" __attribute__((global, __VA_ARGS__)) void tdi_gpu_##name(const Job job)             \
    {                                                                                              \
        uint64_t width = __nvvm_read_ptx_sreg_ntid_x(),                                            \
                 threads = width * __nvvm_read_ptx_sreg_nctaid_x(),                                \
                 step = width * __nvvm_read_ptx_sreg_ctaid_x() + __nvvm_read_ptx_sreg_tid_x();     \
        for (; step < job.steps; step += threads)                                                  \
            tdi_##name##_step(&job, step);                                                         \
    }

#define COPY_KERNEL(name) KERNEL(name, tdi_gpu_job, )
/* Asking for only one block at a time frees registers, so that a sum's loads all go out at once. */
#define BAG_KERNEL(name) KERNEL(name, tdi_bag_job, launch_bounds(TDI_BLOCK_THREADS, 1))
TDI_GPU_KERNELS(COPY_KERNEL)
TDI_BAG_KERNELS(BAG_KERNEL)
