/* Random indices, and PyTorch's rules for them worked out element by element. */
#include "generate.h"

enum { MAX_TERMS = 24, NEW_AXIS = -1 };

typedef struct drafting {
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
} drafting;

static drafting begin(shape batch)
{
    return (drafting){.batch = batch,
                      .index = {.text = "", .valid = true},
                      .terms = NEW(tdict_term, MAX_TERMS),
                      .origin = {.rank = batch.rank}};
}

static void add_term(drafting *draft, tdict_term term, const char *text)
{
    draft->index.text =
        format("%s%s%s", draft->index.text, draft->index.terms.count ? ", " : "", text);
    draft->terms[draft->index.terms.count++] = term;
}

static void add_dim(drafting *draft, int axis, int64_t length, int64_t step)
{
    draft->sliced_axis[draft->sliced.rank] = axis;
    draft->step[draft->sliced.rank] = step;
    draft->sliced.dims[draft->sliced.rank++] = length;
}

static void skip_to(drafting *draft, int axis)
{
    for (; draft->axis < axis; draft->axis++)
        add_dim(draft, draft->axis, draft->batch.dims[draft->axis], 1);
}

static int64_t clamp(int64_t bound, int64_t length)
{
    if (bound < 0)
        return bound < -length ? 0 : bound + length;
    return bound > length ? length : bound;
}

static void add_slice(drafting *draft, int64_t start, int64_t stop, int64_t step)
{
    int64_t length = draft->batch.dims[draft->axis], count = 0;
    for (int64_t i = clamp(start, length); i < clamp(stop, length); i += step)
        count++;
    draft->origin.dims[draft->axis] = clamp(start, length);
    add_dim(draft, draft->axis++, count, step);
    add_term(draft, tdict_term_slice(start, stop, step),
             format("%d:%d:%d", (int)start, stop == TDICT_END ? 99 : (int)stop, (int)step));
}

static int64_t random_position(drafting *draft)
{
    int64_t length = draft->batch.dims[draft->axis];
    if (length)
        return below(2 * length) - length;
    draft->index.valid = false;
    return 0;
}

static tdict_term array_term(const double *values, tdict_dtype dtype, shape of)
{
    tdict_array *array = NEW(tdict_array, 1);
    *array = scattered_array(values, dtype, of);
    return tdict_term_array(array);
}

static void add_integer(drafting *draft)
{
    int64_t position = random_position(draft);
    draft->origin.dims[draft->axis] = clamp(position, draft->batch.dims[draft->axis]);
    draft->axis++;
    add_term(draft,
             one_in(6) ? array_term(&(double){(double)position}, TDICT_INT32, (shape){0})
                       : tdict_term_int(position),
             format("%d", (int)position));
}

static void add_positions(drafting *draft, const double *values, shape of)
{
    if (!draft->index.has_arrays)
        draft->arrays_at = draft->sliced.rank;
    else if (draft->arrays_at != draft->sliced.rank)
        draft->arrays_at = 0;
    draft->index.has_arrays = true;
    draft->array[draft->axis].shape = of;
    draft->array[draft->axis++].values = values;

    shape *common = &draft->common;
    while (common->rank < of.rank)
        *common = with_dim(*common, 0, 1);
    for (int d = 0; d < of.rank; d++)
        if (common->dims[d + common->rank - of.rank] == 1)
            common->dims[d + common->rank - of.rank] = of.dims[d];
    draft->index.valid &= broadcasts(of, *common);
}

static const char *show_values(const double *values, shape of)
{
    const char *text = "";
    for (int64_t i = 0; i < numel(of); i++)
        text = format("%s%s%g", text, i ? " " : "", values[i]);
    return format("%s(%s)", show(of), text);
}

static void add_array(drafting *draft, shape of)
{
    double *values = NEW(double, numel(of));
    int64_t *list = NEW(int64_t, numel(of));
    for (int64_t i = 0; i < numel(of); i++) {
        list[i] = random_position(draft);
        values[i] = (double)list[i];
    }
    add_positions(draft, values, of);
    add_term(draft,
             of.rank == 1 && one_in(2)
                 ? tdict_term_list(list, of.dims[0])
                 : array_term(values, one_in(2) ? TDICT_INT64 : TDICT_INT16, of),
             show_values(values, of));
}

/* A mask stands for one list of coordinates for each of its dims. */
static void add_mask(drafting *draft, int rank)
{
    shape of = head(tail(draft->batch, draft->axis), rank);
    const double *flags;
    tdict_array *mask = NEW(tdict_array, 1);
    *mask = random_mask(of, &flags);
    for (int d = 0; d < rank; d++) {
        double *values = NEW(double, numel(of));
        int64_t count = 0;
        for (int64_t i = 0; i < numel(of); i++)
            if (flags[i] != 0)
                values[count++] = (double)coordinates(of, i).dims[d];
        add_positions(draft, values, (shape){1, {count}});
    }
    add_term(draft,
             rank == 1 && mask->strides[0] == 1 ? tdict_term_mask(mask->data, of.dims[0])
                                                : tdict_term_array(mask),
             format("mask%s", show_values(flags, of)));
}

static shape next_array_shape(const drafting *draft)
{
    if (draft->index.has_arrays && !one_in(4))
        return one_in(4) ? (shape){2, {2, 1}} : draft->common;
    return one_in(4) ? (shape){2, {1 + below(2), 1 + below(3)}}
                     : (shape){1, {one_in(16) ? 0 : 1 + below(4)}};
}

/* Terms for the axes before `end`. */
static void add_terms(drafting *draft, int end, bool arrays)
{
    while (draft->axis < end) {
        int64_t length = draft->batch.dims[draft->axis];
        if (one_in(8) && draft->sliced.rank < 3) {
            add_dim(draft, NEW_AXIS, 1, 0);
            add_term(draft, tdict_term_new_axis(), "None");
        }
        int choice = below(arrays ? 9 : 5);
        if (choice == 0) {
            add_slice(draft, 0, TDICT_END, 1);
        } else if (choice < 3) {
            int64_t start = one_in(4) ? below(2 * length + 3) - length - 1 : below(length / 2 + 1);
            int64_t stop = one_in(2) ? TDICT_END : length + 1 - below(3);
            add_slice(draft, start, one_in(8) ? -1 : stop, 1 + below(2));
        } else if (choice < 5) {
            add_integer(draft);
        } else if (choice < 8) {
            add_array(draft, next_array_shape(draft));
        } else {
            add_mask(draft, 1 + below(end - draft->axis));
        }
    }
}

static int64_t source_position(const drafting *draft, shape at)
{
    shape source = draft->origin;
    shape among_arrays = head(tail(at, draft->arrays_at), draft->common.rank);
    shape among_slices =
        concat(head(at, draft->arrays_at), tail(at, draft->arrays_at + draft->common.rank));
    for (int d = 0; d < draft->sliced.rank; d++)
        if (draft->sliced_axis[d] != NEW_AXIS)
            source.dims[draft->sliced_axis[d]] += among_slices.dims[d] * draft->step[d];
    for (int axis = 0; axis < source.rank; axis++) {
        if (!draft->array[axis].values)
            continue;
        int64_t i = broadcast_position(draft->array[axis].shape, draft->common,
                                       position_at(draft->common, among_arrays));
        source.dims[axis] = clamp((int64_t)draft->array[axis].values[i], draft->batch.dims[axis]);
    }
    return position_at(draft->batch, source);
}

static any_index finish(drafting *draft)
{
    skip_to(draft, draft->batch.rank);
    any_index index = draft->index;
    index.terms.terms = draft->terms;
    if (!index.valid)
        return index;
    shape before = head(draft->sliced, draft->arrays_at),
          after = tail(draft->sliced, draft->arrays_at);
    shape batch = concat(concat(before, draft->common), after);
    int64_t *from = NEW(int64_t, numel(batch));
    for (int64_t i = 0; i < numel(batch); i++)
        from[i] = source_position(draft, coordinates(batch, i));
    index.chosen = (selection){batch, from};
    return index;
}

/* A term that is wrong for the next axis, or one too many. */
static void add_fault(drafting *draft)
{
    int64_t length = draft->axis < draft->batch.rank ? draft->batch.dims[draft->axis] : 0;
    int64_t *positions = NEW(int64_t, 2);
    positions[1] = length;
    const tdict_term faults[] = {tdict_term_int(length), tdict_term_int(-length - 1),
                                 tdict_term_slice(0, 1, -1), tdict_term_list(positions, 2),
                                 tdict_term_mask(NEW(bool, length + 1), length + 1)};
    int choice = below(sizeof faults / sizeof *faults);
    add_term(draft, faults[choice], format("fault %d", choice));
    draft->index.valid = false;
}

any_index random_index(shape batch)
{
    drafting draft = begin(batch);
    bool arrays = one_in(2);
    add_terms(&draft, one_in(2) ? batch.rank : below(batch.rank + 1), arrays);
    if (one_in(25)) {
        add_fault(&draft);
    } else if (one_in(3)) {
        add_term(&draft, tdict_term_ellipsis(), "...");
        skip_to(&draft, draft.axis + below(batch.rank - draft.axis + 1));
        add_terms(&draft, batch.rank, arrays);
    }
    if (!draft.index.valid)
        must_fail(TDICT_E_INDEX);
    return finish(&draft);
}

any_index index_giving(shape batch, shape wanted)
{
    drafting draft = begin(batch);
    bool by_slices = batch.rank >= wanted.rank && !one_in(5);
    int extra = batch.rank - wanted.rank;
    for (int d = 0; by_slices && d < wanted.rank; d++)
        by_slices = wanted.dims[d] <= batch.dims[d + extra];
    for (int axis = 0; axis < batch.rank; axis++) {
        if (!wanted.rank || (by_slices && axis < extra)) {
            add_integer(&draft);
        } else if (by_slices) {
            int64_t length = wanted.dims[axis - extra],
                    start = below(batch.dims[axis] - length + 1);
            add_slice(&draft, start, start + length, 1);
        } else {
            add_array(&draft, wanted);
        }
    }
    draft.index.valid &= batch.rank || !wanted.rank;
    return finish(&draft);
}
