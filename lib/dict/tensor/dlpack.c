/* Tensors to and from other libraries. */
#include "dict/tensor/dlpack.h"

#include "dict/tensor/tensor.h"

static uint8_t type_code(tdict_dtype dtype)
{
    static const uint8_t of_family[] = {[TDI_SIGNED] = 0,
                                        [TDI_UNSIGNED] = 1,
                                        [TDI_FLOAT] = 2,
                                        [TDI_COMPLEX] = 5,
                                        [TDI_BOOLEAN] = 6};
    enum { BFLOAT = 4, FIRST_FLOAT8 = 10, FLOAT4 = 17 }; /* our float8s are in DLPack's order */
    if (dtype == TDICT_FLOAT4_E2M1FN_X2)
        return FLOAT4;
    if (tdi_family_of(dtype) == TDI_STORAGE_ONLY)
        return (uint8_t)(FIRST_FLOAT8 + dtype - TDICT_FLOAT8_E4M3FN);
    return dtype == TDICT_BFLOAT16 ? BFLOAT : of_family[tdi_family_of(dtype)];
}

static uint16_t type_lanes(tdict_dtype dtype)
{
    return dtype == TDICT_FLOAT4_E2M1FN_X2 ? 2 : 1;
}

static uint8_t type_bits(tdict_dtype dtype)
{
    return (uint8_t)(8 * tdi_item_size(dtype) / type_lanes(dtype));
}

static void delete_export(tdi_dl_versioned *self)
{
    tdict_tensor_release(self->manager);
    free(self);
}

tdict_status tdict_tensor_to_dlpack(const tdict_tensor *tensor, tdi_dl_versioned **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(tensor);
    tdict_tensor *exported;
    TDI_TRY(tdi_tensor_share(tensor, &exported));
    if (!(*out = malloc(sizeof **out)))
        return tdict_tensor_release(exported), tdi_no_memory();
    tdict_array *array = &exported->array;
    tdi_dl_tensor described = {
        .data = array->data,
        .device_type = array->device.type == TDICT_CUDA ? TDI_DL_CUDA : TDI_DL_CPU,
        .device_index = array->device.index,
        .rank = array->rank,
        .type_code = type_code(array->dtype),
        .type_bits = type_bits(array->dtype),
        .type_lanes = type_lanes(array->dtype),
        .shape = array->shape,
        .strides = array->strides,
    };
    **out = (tdi_dl_versioned){
        .major = TDI_DL_MAJOR,
        .minor = TDI_DL_MINOR,
        .manager = exported,
        .deleter = delete_export,
        .flags = array->flags & TDICT_NO_WRITE ? TDI_DL_READ_ONLY : 0,
        .tensor = described,
    };
    return TDICT_OK;
}

static tdict_status import_dtype(const tdi_dl_tensor *given, tdict_dtype *out)
{
    for (*out = 1; (int)*out < TDI_DTYPE_END; (*out)++)
        if (type_code(*out) == given->type_code && type_bits(*out) == given->type_bits &&
            type_lanes(*out) == given->type_lanes)
            return TDICT_OK;
    return tdi_fail(TDICT_E_DTYPE, "no dtype for DLPack type code %d of %d bits and %d lanes",
                    given->type_code, given->type_bits, given->type_lanes);
}

static void release_import(void *context)
{
    tdi_dl_versioned *managed = context;
    if (managed->deleter)
        managed->deleter(managed);
}

tdict_status tdict_tensor_from_dlpack(tdi_dl_versioned *managed, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(managed);
    if (managed->major != TDI_DL_MAJOR)
        return tdi_fail(TDICT_E_UNSUPPORTED, "DLPack %u.%u is not version %d", managed->major,
                        managed->minor, TDI_DL_MAJOR);
    const tdi_dl_tensor *given = &managed->tensor;
    bool on_gpu = given->device_type == TDI_DL_CUDA;
    if (!on_gpu && given->device_type != TDI_DL_CPU && given->device_type != TDI_DL_CUDA_HOST)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "DLPack device type %d is neither host memory nor CUDA",
                        given->device_type);
    tdict_dtype dtype;
    TDI_TRY(import_dtype(given, &dtype));
    tdict_shape shape = tdi_shape_of(given->rank, given->shape);
    TDI_TRY(tdi_shape_check(shape, tdi_item_size(dtype)));
    char *data = given->data;
    tdict_array array = tdict_array_of(data ? data + given->byte_offset : NULL, dtype, shape);
    for (int d = 0; given->strides && d < shape.rank; d++)
        array.strides[d] = given->strides[d];
    array.device = on_gpu ? TDICT_CUDA_DEVICE(given->device_index) : TDICT_CPU_DEVICE;
    array.flags = managed->flags & TDI_DL_READ_ONLY ? TDICT_NO_WRITE : 0;
    return tdict_tensor_wrap(&array, release_import, managed, out);
}
