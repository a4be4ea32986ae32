/* A term is null, a number, a bool, or a tag and its contents: ["slice", {"start": ...}]. */
#include "io/formats/saved_index.h"

#include "dict/edit/lock.h"

enum { MAX_TERMS = 2 * TDICT_MAX_RANK + 1, PICK_BYTES = TDICT_MAX_RANK * sizeof(int64_t) };

typedef struct terms {
    tdi_reader *reader;
    size_t count;
    tdict_term term[MAX_TERMS];
    tdict_array array[MAX_TERMS];
    tdi_buffer data[MAX_TERMS];
} terms;

static void free_terms(terms *self)
{
    for (size_t i = 0; i < MAX_TERMS; i++)
        tdi_buffer_free(&self->data[i]);
}

#define bad_index() tdi_damaged("\"index\" is missing or is not an index")

static bool has_tag(const tdi_json *json, const char *tag)
{
    const char *own = tdi_json_word(tdi_json_at(json, 0));
    return own && strcmp(own, tag) == 0;
}

/* Older releases did not tag their sequences. */
static const tdi_json *untagged(const tdi_json *json)
{
    bool is_tagged = has_tag(json, "tuple") || has_tag(json, "list") || has_tag(json, "tensor");
    return is_tagged ? tdi_json_at(json, 1) : json;
}

static tdict_status read_bounds(const tdi_json *json, tdict_term *out)
{
    static const char *const names[] = {"start", "stop", "step"};
    int64_t *bounds[] = {&out->start, &out->stop, &out->step};
    *out = tdict_term_all();
    if (!tdi_json_is_object(json))
        return bad_index();
    for (size_t i = 0; i < TDI_COUNT(names); i++) {
        const tdi_json *given = tdi_json_get(json, names[i]);
        if (given && !tdi_json_integer(given, bounds[i]) && *bounds[i] != TDICT_END)
            return bad_index();
    }
    return TDICT_OK;
}

static tdict_status read_range(terms *self, const tdi_json *json, tdict_array *array,
                               tdi_buffer *data)
{
    tdict_term range;
    TDI_TRY(read_bounds(json, &range));
    if (!range.step)
        return bad_index();
    __int128 span = (__int128)range.stop - range.start + range.step + (range.step < 0 ? 1 : -1);
    __int128 count = span / range.step;
    array->shape[array->rank++] = count < 0 ? 0 : count > INT64_MAX ? INT64_MAX : (int64_t)count;
    TDI_TRY(tdi_reader_charge(self->reader, array->shape[0], PICK_BYTES));
    for (int64_t i = 0; i < array->shape[0]; i++)
        tdi_buffer_append(data, &(int64_t){(int64_t)(range.start + (__int128)i * range.step)},
                          sizeof(int64_t));
    return TDICT_OK;
}

static tdict_status read_elements(const tdi_json *json, const tdict_array *array, int dim,
                                  tdi_buffer *data)
{
    int64_t position;
    json = untagged(json);
    if (dim < array->rank && tdi_json_length(json) == array->shape[dim])
        for (int64_t i = 0; i < array->shape[dim]; i++)
            TDI_TRY(read_elements(tdi_json_at(json, i), array, dim + 1, data));
    else if (dim == array->rank && array->dtype == TDICT_BOOL && tdi_json_is_bool(json))
        tdi_buffer_append(data, &(bool){tdi_json_is_true(json)}, sizeof(bool));
    else if (dim == array->rank && array->dtype != TDICT_BOOL && tdi_json_integer(json, &position))
        tdi_buffer_append(data, &position, sizeof position);
    else
        return bad_index();
    return TDICT_OK;
}

/* Its first element gives its shape, and says whether it is a mask. */
static tdict_status read_array(const tdi_json *json, tdict_array *array, tdi_buffer *data)
{
    const tdi_json *first = untagged(json);
    for (; tdi_json_length(first) >= 0; first = untagged(tdi_json_at(first, 0))) {
        TDI_TRY(tdi_rank_check(array->rank + 1));
        array->shape[array->rank++] = tdi_json_length(first);
    }
    if (tdi_json_is_bool(first))
        array->dtype = TDICT_BOOL;
    return read_elements(json, array, 0, data);
}

static tdict_status add_term(terms *self, const tdi_json *json)
{
    if (self->count == MAX_TERMS)
        return bad_index();
    tdict_term *term = &self->term[self->count];
    tdict_array *array = &self->array[self->count];
    tdi_buffer *data = &self->data[self->count++];
    int64_t position;
    if (!json)
        return *term = tdict_term_new_axis(), TDICT_OK;
    if (has_tag(json, "ellipsis"))
        return *term = tdict_term_ellipsis(), TDICT_OK;
    if (tdi_json_integer(untagged(json), &position))
        return *term = tdict_term_int(position), TDICT_OK;
    if (has_tag(json, "slice"))
        return read_bounds(tdi_json_at(json, 1), term);
    *array = (tdict_array){.dtype = TDICT_INT64, .device = TDICT_CPU_DEVICE};
    TDI_TRY(has_tag(json, "range") ? read_range(self, tdi_json_at(json, 1), array, data)
                                   : read_array(json, array, data));
    array->data = data->data;
    tdi_row_major_strides(tdi_array_shape(array), 1, array->strides);
    *term = tdict_term_array(array);
    return tdi_buffer_status(data);
}

/* Arrays broadcast together, so a short index can pick a great many rows. This is an upper bound.
 */
static double count_picks(const terms *self)
{
    double from_right[TDICT_MAX_RANK] = {0}, count = 1;
    for (const tdict_array *it = self->array; it != self->array + self->count; it++) {
        int64_t flat = it->dtype == TDICT_BOOL ? tdi_numel(tdi_array_shape(it)) : 0;
        from_right[0] = TDI_MAX(from_right[0], (double)flat);
        for (int d = 0; it->dtype == TDICT_INT64 && d < it->rank; d++)
            from_right[d] = TDI_MAX(from_right[d], (double)it->shape[it->rank - 1 - d]);
    }
    for (int d = 0; d < TDICT_MAX_RANK; d++)
        count *= TDI_MAX(from_right[d], 1.0);
    return count;
}

/* Each pick of a stack is a view of its own, and one of a sub-dict may stand for all of its picks.
 */
static tdict_status charge_picks(const terms *self, const tdict *source)
{
    double count = count_picks(self);
    if (count > 1 && tdi_has_kind(source, TDICT_SUB_DICT))
        count *= (double)tdi_numel(tdi_batch(source));
    return tdi_reader_charge(self->reader, (int64_t)TDI_MIN(count, 1e18),
                             tdi_has_kind(source, TDICT_LAZY_STACK) ? tdi_bytes_of_row(source)
                                                                    : PICK_BYTES);
}

tdict_status tdi_apply_saved_index(tdi_reader *reader, const tdi_json *index, tdict *source,
                                   tdict **out)
{
    TDI_CLEANUP(free_terms) terms all = {.reader = reader};
    const tdi_json *list = has_tag(index, "tuple") ? tdi_json_at(index, 1) : index;
    if (tdi_json_length(list) < 0)
        return bad_index();
    for (int64_t i = 0; i < tdi_json_length(list); i++)
        TDI_TRY(add_term(&all, tdi_json_at(list, i)));
    TDI_TRY(charge_picks(&all, source));
    tdict_status status = tdict_index(source, (tdict_idx){all.count, all.term}, out);
    if (status != TDICT_E_NO_VIEW)
        return status;
    tdi_mark_locked(source); /* a sub-dict's lock does not reach its parent */
    return tdict_sub(source, (tdict_idx){all.count, all.term}, out);
}
