/* The layout of DLPack 1.x, which is a stable ABI. Distributions still ship the header of 0.x. */
#ifndef TDI_DICT_TENSOR_DLPACK_H
#define TDI_DICT_TENSOR_DLPACK_H

#include <stdint.h>

enum { TDI_DL_MAJOR = 1, TDI_DL_MINOR = 1, TDI_DL_READ_ONLY = 1 };
enum { TDI_DL_CPU = 1, TDI_DL_CUDA = 2, TDI_DL_CUDA_HOST = 3 };

typedef struct tdi_dl_tensor {
    void *data;
    int32_t device_type, device_index, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} tdi_dl_tensor;

typedef struct DLManagedTensorVersioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    tdi_dl_tensor tensor;
} tdi_dl_versioned;

#endif
