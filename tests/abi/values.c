/* Prints what the headers' inline functions give, and their macros that are not plain numbers. */
#include <inttypes.h>
#include <stdio.h>
#include <tdict/tdict.h>

#define SHOW(kind, value) (printf("%s =", #value), show_##kind(value), putchar('\n'))

static const int64_t positions[] = {2, 0};
static const bool mask[] = {true, false, true};
static const tdict_array array;

static const char *name_of(const void *pointer)
{
    return pointer == positions ? "positions"
           : pointer == mask    ? "mask"
           : pointer == &array  ? "array"
           : pointer            ? "other"
                                : "NULL";
}

static void show_text(const char *text)
{
    printf(" %s", text ? text : "NULL");
}

static void show_device(tdict_device device)
{
    printf(" device %d:%d", device.type, device.index);
}

static void show_shape(tdict_shape shape)
{
    printf(" rank %d", shape.rank);
    for (int d = 0; d < shape.rank; d++)
        printf(" %" PRId64, shape.dims[d]);
}

static void show_key(tdict_key key)
{
    printf(" parts %zu lengths %s", key.count, name_of(key.lengths));
    for (size_t i = 0; i < key.count; i++)
        show_text(key.parts[i]);
}

static void show_scalar(tdict_scalar scalar)
{
    printf(" dtype %d bits %" PRIx64, scalar.dtype, scalar.as.u);
    if (scalar.dtype == TDICT_FLOAT64 || scalar.dtype == TDICT_COMPLEX128)
        printf(" imaginary %g", scalar.as.f[1]);
}

static void show_array(const tdict_array *given)
{
    printf(" %s dtype %d", name_of(given->data), given->dtype);
    show_shape((tdict_shape){given->rank, given->shape});
}

static void show_term(tdict_term term)
{
    printf(" kind %d %" PRId64 ":%" PRId64 ":%" PRId64 " %s", term.kind, term.start, term.stop,
           term.step, name_of(term.data));
}

static void show_index(tdict_idx index)
{
    for (size_t i = 0; i < index.count; i++)
        show_term(index.terms[i]);
}

static void show_place(const tdict_place *place)
{
    printf(" sized %d backing %d flags %u", place->struct_size == sizeof *place, place->backing,
           place->flags);
    show_text(place->name);
    show_device(place->device);
}

static void show_opts(const tdict_open_opts *opts)
{
    printf(" sized %d flags %u", opts->struct_size == sizeof *opts, opts->flags);
}

int main(void)
{
    SHOW(text, TDICT_NPY_KEY);
    SHOW(device, TDICT_CPU_DEVICE);
    SHOW(device, TDICT_RAM_DEVICE);
    SHOW(device, TDICT_CUDA_DEVICE(3));
    SHOW(shape, TDICT_SHAPE(4, 3));
    SHOW(shape, TDICT_NO_DIMS);
    SHOW(key, TDICT_KEY("next", "obs"));
    SHOW(key, TDICT_ROOT);
    SHOW(scalar, tdict_int(-2));
    SHOW(scalar, tdict_uint(2));
    SHOW(scalar, tdict_real(1.5));
    SHOW(scalar, tdict_complex(1.5, -2));
    SHOW(array, TDICT_ARRAY(positions, TDICT_INT64, TDICT_SHAPE(2)));
    SHOW(term, tdict_term_int(5));
    SHOW(term, tdict_term_slice(1, 9, 2));
    SHOW(term, tdict_term_all());
    SHOW(term, tdict_term_ellipsis());
    SHOW(term, tdict_term_new_axis());
    SHOW(term, tdict_term_list(positions, 2));
    SHOW(term, tdict_term_mask(mask, 3));
    SHOW(term, tdict_term_array(&array));
    SHOW(index, TDICT_INDEX(tdict_term_all(), tdict_term_int(5)));
    SHOW(index, TDICT_AT(5));
    SHOW(index, TDICT_RANGE(1, 9));
    SHOW(index, TDICT_ROWS(positions, 2));
    SHOW(index, TDICT_MASK(mask, 3));
    SHOW(place, TDICT_IN_HEAP);
    SHOW(place, TDICT_IN_SHM("name"));
    SHOW(place, TDICT_IN_FILE("path"));
    SHOW(place, TDICT_IN_PINNED);
    SHOW(place, TDICT_ON(TDICT_CUDA_DEVICE(3)));
    SHOW(opts, TDICT_OPTS(tdict_open_opts, .flags = 7));
}
