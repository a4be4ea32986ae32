/* Random indices, and PyTorch's rules for them worked out element by element. */
#include "generate.h"

enum { MAX_TERMS = 24, NEW_AXIS = -1 };

typedef struct index_builder {
    shape batch;
    any_index index;
    tdict_term *terms;
    int axis;     /* the next one to be consumed */
    shape origin; /* from integers and the starts of slices */
    shape sliced; /* the dims that slices and new axes give */
    int sliced_axis[TDICT_MAX_RANK];
    int64_t step[TDICT_MAX_RANK];
    shape common; /* what the arrays broadcast to */
    int arrays_at;
    struct {
        shape shape;
        const double *values; /* NULL if no array indexes this axis */
    } array[TDICT_MAX_RANK];
} index_builder;

static index_builder begin(shape batch)
{
    return (index_builder){.batch = batch,
                           .index = {.text = "", .valid = true},
                           .terms = NEW(tdict_term, MAX_TERMS),
                           .origin = {.rank = batch.rank}};
}

static void add_term(index_builder *builder, tdict_term term, const char *text)
{
    builder->index.text =
        format("%s%s%s", builder->index.text, builder->index.terms.count ? ", " : "", text);
    builder->terms[builder->index.terms.count++] = term;
}

static void add_dim(index_builder *builder, int axis, int64_t length, int64_t step)
{
    builder->sliced_axis[builder->sliced.rank] = axis;
    builder->step[builder->sliced.rank] = step;
    builder->sliced.dims[builder->sliced.rank++] = length;
}

static void skip_to(index_builder *builder, int axis)
{
    for (; builder->axis < axis; builder->axis++)
        add_dim(builder, builder->axis, builder->batch.dims[builder->axis], 1);
}

static int64_t clamp(int64_t bound, int64_t length)
{
    if (bound < 0)
        return bound < -length ? 0 : bound + length;
    return bound > length ? length : bound;
}

static void add_slice(index_builder *builder, int64_t start, int64_t stop, int64_t step)
{
    int64_t length = builder->batch.dims[builder->axis], count = 0;
    for (int64_t i = clamp(start, length); i < clamp(stop, length); i += step)
        count++;
    builder->origin.dims[builder->axis] = clamp(start, length);
    add_dim(builder, builder->axis++, count, step);
    add_term(builder, tdict_term_slice(start, stop, step),
             format("%d:%d:%d", (int)start, stop == TDICT_END ? 99 : (int)stop, (int)step));
}

static int64_t random_position(index_builder *builder)
{
    int64_t length = builder->batch.dims[builder->axis];
    if (length)
        return below(2 * length) - length;
    builder->index.valid = false;
    return 0;
}

static tdict_term array_term(const double *values, tdict_dtype dtype, shape of)
{
    tdict_array *array = NEW(tdict_array, 1);
    *array = scattered_array(values, dtype, of);
    return tdict_term_array(array);
}

static void add_integer(index_builder *builder)
{
    int64_t position = random_position(builder);
    builder->origin.dims[builder->axis] = clamp(position, builder->batch.dims[builder->axis]);
    builder->axis++;
    add_term(builder,
             one_in(6) ? array_term(&(double){(double)position}, TDICT_INT32, (shape){0})
                       : tdict_term_int(position),
             format("%d", (int)position));
}

static void add_positions(index_builder *builder, const double *values, shape of)
{
    if (!builder->index.has_arrays)
        builder->arrays_at = builder->sliced.rank;
    else if (builder->arrays_at != builder->sliced.rank)
        builder->arrays_at = 0;
    builder->index.has_arrays = true;
    builder->array[builder->axis].shape = of;
    builder->array[builder->axis++].values = values;

    shape *common = &builder->common;
    while (common->rank < of.rank)
        *common = with_dim(*common, 0, 1);
    for (int d = 0; d < of.rank; d++)
        if (common->dims[d + common->rank - of.rank] == 1)
            common->dims[d + common->rank - of.rank] = of.dims[d];
    builder->index.valid &= broadcasts(of, *common);
}

static const char *show_values(const double *values, shape of)
{
    const char *text = "";
    for (int64_t i = 0; i < numel(of); i++)
        text = format("%s%s%g", text, i ? " " : "", values[i]);
    return format("%s(%s)", show(of), text);
}

static void add_array(index_builder *builder, shape of)
{
    double *values = NEW(double, numel(of));
    int64_t *list = NEW(int64_t, numel(of));
    for (int64_t i = 0; i < numel(of); i++) {
        list[i] = random_position(builder);
        values[i] = (double)list[i];
    }
    add_positions(builder, values, of);
    add_term(builder,
             of.rank == 1 && one_in(2)
                 ? tdict_term_list(list, of.dims[0])
                 : array_term(values, one_in(2) ? TDICT_INT64 : TDICT_INT16, of),
             show_values(values, of));
}

/* A mask stands for one list of coordinates for each of its dims. */
static void add_mask(index_builder *builder, int rank)
{
    shape of = head(tail(builder->batch, builder->axis), rank);
    const double *flags;
    tdict_array *mask = NEW(tdict_array, 1);
    *mask = random_mask(of, &flags);
    for (int d = 0; d < rank; d++) {
        double *values = NEW(double, numel(of));
        int64_t count = 0;
        for (int64_t i = 0; i < numel(of); i++)
            if (flags[i] != 0)
                values[count++] = (double)coordinates(of, i).dims[d];
        add_positions(builder, values, (shape){1, {count}});
    }
    add_term(builder,
             rank == 1 && mask->strides[0] == 1 ? tdict_term_mask(mask->data, of.dims[0])
                                                : tdict_term_array(mask),
             format("mask%s", show_values(flags, of)));
}

static shape next_array_shape(const index_builder *builder)
{
    if (builder->index.has_arrays && !one_in(4))
        return one_in(4) ? (shape){2, {2, 1}} : builder->common;
    return one_in(4) ? (shape){2, {1 + below(2), 1 + below(3)}}
                     : (shape){1, {one_in(16) ? 0 : 1 + below(4)}};
}

/* Terms for the axes before `end`. */
static void add_terms(index_builder *builder, int end, bool arrays)
{
    while (builder->axis < end) {
        int64_t length = builder->batch.dims[builder->axis];
        if (one_in(8) && builder->sliced.rank < 3) {
            add_dim(builder, NEW_AXIS, 1, 0);
            add_term(builder, tdict_term_new_axis(), "None");
        }
        int choice = below(arrays ? 9 : 5);
        if (choice == 0) {
            add_slice(builder, 0, TDICT_END, 1);
        } else if (choice < 3) {
            int64_t start = one_in(4) ? below(2 * length + 3) - length - 1 : below(length / 2 + 1);
            int64_t stop = one_in(2) ? TDICT_END : length + 1 - below(3);
            add_slice(builder, start, one_in(8) ? -1 : stop, 1 + below(2));
        } else if (choice < 5) {
            add_integer(builder);
        } else if (choice < 8) {
            add_array(builder, next_array_shape(builder));
        } else {
            add_mask(builder, 1 + below(end - builder->axis));
        }
    }
}

static int64_t source_position(const index_builder *builder, shape at)
{
    shape source = builder->origin;
    shape among_arrays = head(tail(at, builder->arrays_at), builder->common.rank);
    shape among_slices =
        concat(head(at, builder->arrays_at), tail(at, builder->arrays_at + builder->common.rank));
    for (int d = 0; d < builder->sliced.rank; d++)
        if (builder->sliced_axis[d] != NEW_AXIS)
            source.dims[builder->sliced_axis[d]] += among_slices.dims[d] * builder->step[d];
    for (int axis = 0; axis < source.rank; axis++) {
        if (!builder->array[axis].values)
            continue;
        int64_t i = broadcast_position(builder->array[axis].shape, builder->common,
                                       position_at(builder->common, among_arrays));
        source.dims[axis] =
            clamp((int64_t)builder->array[axis].values[i], builder->batch.dims[axis]);
    }
    return position_at(builder->batch, source);
}

static any_index finish(index_builder *builder)
{
    skip_to(builder, builder->batch.rank);
    any_index index = builder->index;
    index.terms.terms = builder->terms;
    if (!index.valid)
        return index;
    shape before = head(builder->sliced, builder->arrays_at),
          after = tail(builder->sliced, builder->arrays_at);
    shape batch = concat(concat(before, builder->common), after);
    int64_t *from = NEW(int64_t, numel(batch));
    for (int64_t i = 0; i < numel(batch); i++)
        from[i] = source_position(builder, coordinates(batch, i));
    index.chosen = (selection){batch, from};
    return index;
}

/* A term that is wrong for the next axis, or one too many. */
static void add_fault(index_builder *builder)
{
    int64_t length = builder->axis < builder->batch.rank ? builder->batch.dims[builder->axis] : 0;
    int64_t *positions = NEW(int64_t, 2);
    positions[1] = length;
    const tdict_term faults[] = {tdict_term_int(length), tdict_term_int(-length - 1),
                                 tdict_term_slice(0, 1, -1), tdict_term_list(positions, 2),
                                 tdict_term_mask(NEW(bool, length + 1), length + 1)};
    int choice = below(sizeof faults / sizeof *faults);
    add_term(builder, faults[choice], format("fault %d", choice));
    builder->index.valid = false;
}

any_index random_index(shape batch)
{
    index_builder builder = begin(batch);
    bool arrays = one_in(2);
    add_terms(&builder, one_in(2) ? batch.rank : below(batch.rank + 1), arrays);
    if (one_in(25)) {
        add_fault(&builder);
    } else if (one_in(3)) {
        add_term(&builder, tdict_term_ellipsis(), "...");
        skip_to(&builder, builder.axis + below(batch.rank - builder.axis + 1));
        add_terms(&builder, batch.rank, arrays);
    }
    if (!builder.index.valid)
        must_fail(TDICT_E_INDEX);
    return finish(&builder);
}

any_index index_giving(shape batch, shape wanted)
{
    index_builder builder = begin(batch);
    bool by_slices = batch.rank >= wanted.rank && !one_in(5);
    int extra = batch.rank - wanted.rank;
    for (int d = 0; by_slices && d < wanted.rank; d++)
        by_slices = wanted.dims[d] <= batch.dims[d + extra];
    for (int axis = 0; axis < batch.rank; axis++) {
        if (!wanted.rank || (by_slices && axis < extra)) {
            add_integer(&builder);
        } else if (by_slices) {
            int64_t length = wanted.dims[axis - extra],
                    start = below(batch.dims[axis] - length + 1);
            add_slice(&builder, start, start + length, 1);
        } else {
            add_array(&builder, wanted);
        }
    }
    builder.index.valid &= batch.rank || !wanted.rank;
    return finish(&builder);
}
