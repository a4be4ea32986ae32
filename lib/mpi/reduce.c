/* All-reduce. MPI has no 16-bit floats, and Open MPI's vector code saturates small integers, so
 * those travel as a wider *carrier*. Each carrier takes one call: in place if its values are one
 * stretch of the image, and otherwise in a buffer. */
#include "kernel/copy/cast.h"
#include "mpi/communicator.h"

/* MPI's counts are ints, and it takes working memory in proportion. */
enum { MOST_AT_ONCE = 1 << 28 };

static const tdict_dtype carriers[] = {TDICT_BOOL,  TDICT_UINT32,  TDICT_UINT64, TDICT_INT32,
                                       TDICT_INT64, TDICT_FLOAT32, TDICT_FLOAT64};

/* A complex number is two reals. */
static tdict_dtype real_dtype(tdict_dtype dtype)
{
    return dtype == TDICT_COMPLEX32    ? TDICT_FLOAT16
           : dtype == TDICT_COMPLEX64  ? TDICT_FLOAT32
           : dtype == TDICT_COMPLEX128 ? TDICT_FLOAT64
                                       : dtype;
}

/* 0 for float8. */
static tdict_dtype carrier_of(tdict_dtype dtype)
{
    switch (dtype = real_dtype(dtype)) {
    case TDICT_UINT8:
    case TDICT_UINT16:
    case TDICT_INT8:
    case TDICT_INT16:
        return TDICT_INT32;
    case TDICT_FLOAT16:
    case TDICT_BFLOAT16:
        return TDICT_FLOAT32;
    default:
        return dtype <= TDICT_FLOAT64 ? dtype : 0;
    }
}

static MPI_Datatype datatype_of(tdict_dtype carrier)
{
    return carrier == TDICT_BOOL      ? MPI_C_BOOL
           : carrier == TDICT_UINT32  ? MPI_UINT32_T
           : carrier == TDICT_UINT64  ? MPI_UINT64_T
           : carrier == TDICT_INT32   ? MPI_INT32_T
           : carrier == TDICT_INT64   ? MPI_INT64_T
           : carrier == TDICT_FLOAT32 ? MPI_FLOAT
                                      : MPI_DOUBLE;
}

static MPI_Op operation_of(tdict_dtype carrier, tdict_reduction reduction)
{
    if (carrier == TDICT_BOOL)
        return reduction == TDICT_REDUCE_MIN ? MPI_LAND : MPI_LOR;
    return reduction == TDICT_REDUCE_MIN   ? MPI_MIN
           : reduction == TDICT_REDUCE_MAX ? MPI_MAX
                                           : MPI_SUM;
}

/* `count` is a multiple of 8, and saying so lets the compiler use vectors. */
static void divide(char *values, int64_t count, tdict_dtype carrier, int ranks)
{
    for (int64_t i = 0; i < count; i += 8) {
        if (carrier == TDICT_FLOAT32)
            for (int lane = 0; lane < 8; lane++)
                ((float *)values)[i + lane] /= (float)ranks;
        else
            for (int lane = 0; lane < 8; lane++)
                ((double *)values)[i + lane] /= ranks;
    }
}

tdict_status tdi_all_reduce(tdict_mpi *mpi, char *values, int64_t count, tdict_dtype dtype,
                            tdict_reduction reduction)
{
    for (int64_t done = 0; done < count; done += MOST_AT_ONCE)
        TDI_TRY(TDI_MPI(MPI_Allreduce, MPI_IN_PLACE,
                        values + done * (int64_t)tdict_dtype_size(dtype),
                        (int)TDI_MIN(count - done, MOST_AT_ONCE), datatype_of(dtype),
                        operation_of(dtype, reduction), mpi->comm));
    if (reduction == TDICT_REDUCE_MEAN)
        divide(values, count, dtype, mpi->size);
    return TDICT_OK;
}

#define EACH_STRETCH(it, layout)                                                                   \
    for (const tdi_stretch *(it) = (const tdi_stretch *)(layout)->stretches.data,                  \
                           *it##_end = (it) + TDI_ITEMS(&(layout)->stretches, tdi_stretch);        \
         (it) != it##_end; (it)++)

static int64_t count_of(const tdi_stretch *stretch)
{
    return stretch->bytes / (int64_t)tdict_dtype_size(real_dtype(stretch->dtype));
}

typedef struct carrier_use {
    int64_t count;
    const tdi_stretch *in_place; /* or NULL */
} carrier_use;

static carrier_use use_of(const tdi_layout *layout, tdict_dtype carrier)
{
    carrier_use it = {0};
    EACH_STRETCH (stretch, layout) {
        if (carrier_of(stretch->dtype) != carrier || !stretch->bytes)
            continue;
        it.in_place = !it.count && real_dtype(stretch->dtype) == carrier ? stretch : NULL;
        it.count += count_of(stretch);
    }
    return it;
}

static tdict_status check_dtype(tdict_dtype dtype, tdict_reduction reduction)
{
    tdict_dtype carrier = carrier_of(dtype);
    const char *lacks = !carrier                                                      ? "arithmetic"
                        : reduction == TDICT_REDUCE_MEAN && carrier < TDICT_FLOAT32   ? "mean"
                        : reduction >= TDICT_REDUCE_MIN && dtype != real_dtype(dtype) ? "order"
                                                                                      : NULL;
    return lacks ? tdi_fail(TDICT_E_DTYPE, "%s has no %s", tdict_dtype_name(dtype), lacks)
                 : TDICT_OK;
}

static tdict_status get_ready(tdi_collective *call)
{
    tdi_storage **buffer = call->context;
    int64_t bytes = 0;
    EACH_STRETCH (stretch, call->layout) {
        if (check_dtype(stretch->dtype, (tdict_reduction)call->header.reduction)) {
            tdi_layout_add_key_to_error(call->layout, stretch->dtype);
            return TDICT_E_DTYPE;
        }
    }
    for (size_t i = 0; i < TDI_COUNT(carriers); i++) {
        carrier_use it = use_of(call->layout, carriers[i]);
        bytes = TDI_MAX(bytes, it.in_place ? 0 : it.count * (int64_t)tdict_dtype_size(carriers[i]));
    }
    tdi_return_buffer(call->mpi, TDI_TAKE(*buffer));
    return bytes ? tdi_borrow_buffer(call->mpi, bytes, buffer) : TDICT_OK;
}

static void convert_stretches(const tdi_collective *call, tdict_dtype carrier, char *buffer,
                              bool back)
{
    EACH_STRETCH (stretch, call->layout) {
        if (carrier_of(stretch->dtype) != carrier)
            continue;
        char *values = call->part.images + stretch->offset;
        tdict_dtype dtype = real_dtype(stretch->dtype);
        if (back)
            tdi_convert(dtype, values, carrier, buffer, count_of(stretch));
        else
            tdi_convert(carrier, buffer, dtype, values, count_of(stretch));
        buffer += count_of(stretch) * (int64_t)tdict_dtype_size(carrier);
    }
}

static tdict_status reduce_images(const tdi_collective *call, const tdi_storage *buffer)
{
    for (size_t i = 0; i < TDI_COUNT(carriers); i++) {
        carrier_use it = use_of(call->layout, carriers[i]);
        if (!it.count)
            continue;
        char *values = it.in_place ? call->part.images + it.in_place->offset : buffer->base;
        if (!it.in_place)
            convert_stretches(call, carriers[i], values, false);
        TDI_TRY(tdi_all_reduce(call->mpi, values, it.count, carriers[i],
                               (tdict_reduction)call->header.reduction));
        if (!it.in_place)
            convert_stretches(call, carriers[i], values, true);
    }
    return tdi_endpoint_deliver(&call->part);
}

tdict_status tdict_mpi_all_reduce_(tdict_mpi *mpi, tdict *td, tdict_reduction reduction)
{
    TDI_TRY(tdi_mpi_check(mpi));
    tdi_storage *buffer = NULL;
    TDI_COLLECTIVE(
        call, mpi, {.call = TDI_ALL_REDUCE, .reduction = (int16_t)reduction}, .root_leads = true,
        .part = {.role = TDI_SENDS | TDI_RECEIVES | TDI_REDUCES, .dicts = &td, .count = 1},
        .get_ready = get_ready, .context = &buffer);
    tdict_status status = td ? TDICT_OK : tdi_missing("td");
    if ((unsigned)reduction > TDICT_REDUCE_MAX)
        status = tdi_fail(TDICT_E_ARG, "%d is not a reduction", reduction);
    status = tdi_collective_open(&call, status);
    if (!status)
        status = reduce_images(&call, buffer);
    tdi_return_buffer(mpi, buffer);
    return status;
}
