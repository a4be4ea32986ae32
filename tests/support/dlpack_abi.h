/* DLPack 1.x, declared apart from the library's own copy so that the tests check that one.
 * Distributions still ship 0.x. */
#ifndef TESTS_SUPPORT_DLPACK_ABI_H
#define TESTS_SUPPORT_DLPACK_ABI_H

#include <stdint.h>

typedef struct DLManagedTensorVersioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} managed_tensor;

enum { DL_CPU = 1, DL_CUDA = 2, DL_OPENCL = 4, DL_READ_ONLY = 1 };
enum {
    DL_INT,
    DL_UINT,
    DL_FLOAT,
    DL_BFLOAT = 4,
    DL_COMPLEX,
    DL_BOOL,
    DL_FLOAT8_E4M3FN = 10,
    DL_FLOAT8_E8M0FNU = 14
};

#endif
