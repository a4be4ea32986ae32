/* Tensors to and from other libraries. Distributions still ship DLPack 0.x, so the layout of the
 * 1.x exchange struct, which is a stable ABI, is spelled out here. */
#include "dict/tensor.h"

enum { ABI_MAJOR = 1, ABI_MINOR = 1, FLAG_READ_ONLY = 1 };
enum { DEVICE_CPU = 1, DEVICE_CUDA_HOST = 3 };

struct DLManagedTensorVersioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    void *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

static uint8_t type_code(tdict_dtype dtype)
{
    static const uint8_t of_family[] = {[TDI_SIGNED] = 0,
                                        [TDI_UNSIGNED] = 1,
                                        [TDI_FLOAT] = 2,
                                        [TDI_COMPLEX] = 5,
                                        [TDI_BOOLEAN] = 6};
    enum { BFLOAT = 4, FIRST_FLOAT8 = 10 }; /* ours are in DLPack's order */
    if (tdi_family_of(dtype) == TDI_STORAGE_ONLY)
        return (uint8_t)(FIRST_FLOAT8 + dtype - TDICT_FLOAT8_E4M3FN);
    return dtype == TDICT_BFLOAT16 ? BFLOAT : of_family[tdi_family_of(dtype)];
}

static void delete_export(struct DLManagedTensorVersioned *self)
{
    tdict_tensor_release(self->manager);
    free(self);
}

tdict_status tdict_tensor_to_dlpack(tdict_tensor *tensor, struct DLManagedTensorVersioned **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(tensor);
    *out = malloc(sizeof **out);
    if (!*out)
        return tdi_no_memory();
    tdict_array *array = (tdict_array *)tdict_tensor_array(tensor);
    **out = (struct DLManagedTensorVersioned){
        .major = ABI_MAJOR,
        .minor = ABI_MINOR,
        .manager = tdict_tensor_retain(tensor),
        .deleter = delete_export,
        .flags = array->flags & TDICT_ARRAY_READ_ONLY ? FLAG_READ_ONLY : 0,
        .data = array->data,
        .device_type = DEVICE_CPU,
        .rank = array->rank,
        .type_code = type_code(array->dtype),
        .type_bits = (uint8_t)(8 * tdi_item_size(array->dtype)),
        .type_lanes = 1,
        .shape = array->shape,
        .strides = array->strides,
    };
    return TDICT_OK;
}

static tdict_status import_dtype(const struct DLManagedTensorVersioned *managed, tdict_dtype *out)
{
    for (*out = 1; (int)*out < TDI_DTYPE_END; (*out)++)
        if (type_code(*out) == managed->type_code &&
            8 * tdi_item_size(*out) == managed->type_bits && managed->type_lanes == 1)
            return TDICT_OK;
    return tdi_fail(TDICT_E_DTYPE, "no dtype for DLPack type code %d of %d bits and %d lanes",
                    managed->type_code, managed->type_bits, managed->type_lanes);
}

static void release_import(void *context)
{
    struct DLManagedTensorVersioned *managed = context;
    if (managed->deleter)
        managed->deleter(managed);
}

tdict_status tdict_tensor_from_dlpack(struct DLManagedTensorVersioned *managed, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(managed);
    if (managed->major != ABI_MAJOR)
        return tdi_fail(TDICT_E_UNSUPPORTED, "DLPack %u.%u is not version %d", managed->major,
                        managed->minor, ABI_MAJOR);
    if (managed->device_type != DEVICE_CPU && managed->device_type != DEVICE_CUDA_HOST)
        return tdi_fail(TDICT_E_UNSUPPORTED, "DLPack device type %d is not host memory",
                        managed->device_type);
    tdict_dtype dtype;
    TDI_TRY(import_dtype(managed, &dtype));
    tdict_shape shape = tdi_shape(managed->rank, managed->shape);
    TDI_TRY(tdi_shape_check(shape, tdi_item_size(dtype)));
    char *data = managed->data;
    tdict_array array = tdict_array_of(data ? data + managed->byte_offset : NULL, dtype, shape);
    for (int d = 0; managed->strides && d < shape.rank; d++)
        array.strides[d] = managed->strides[d];
    array.flags = managed->flags & FLAG_READ_ONLY ? TDICT_ARRAY_READ_ONLY : 0;
    return tdict_tensor_wrap(&array, release_import, managed, out);
}
