#include "kinds.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct kept {
    struct kept *earlier;
    tdict *td;
    tdict_list *list;
    tdict_tensor *tensor;
    char *text;
    tdict_plan *plan;
} kept;

static kept *latest;

static kept *keep(kept one)
{
    one.earlier = latest;
    latest = malloc(sizeof one);
    if (!latest)
        abort();
    *latest = one;
    return latest;
}

static void release_all_kept(void)
{
    while (latest) {
        kept one = *latest;
        free(latest);
        latest = one.earlier;
        tdict_release(one.td);
        tdict_list_release(one.list);
        tdict_tensor_release(one.tensor);
        tdict_string_free(one.text);
        tdict_plan_release(one.plan);
    }
}

tdict *keep_dict(tdict *td)
{
    return keep((kept){.td = td})->td;
}

tdict_list *keep_list(tdict_list *list)
{
    return keep((kept){.list = list})->list;
}

tdict_tensor *keep_tensor(tdict_tensor *tensor)
{
    return keep((kept){.tensor = tensor})->tensor;
}

char *keep_text(char *text)
{
    return keep((kept){.text = text})->text;
}

tdict_plan *keep_plan(tdict_plan *plan)
{
    return keep((kept){.plan = plan})->plan;
}

TCase *add_kinds_case(Suite *suite, const char *name)
{
    TCase *tests = add_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, release_all_kept);
    return tests;
}

tdict_kind kind_of_variant(int variant)
{
    return TDICT_LIST_(tdict_kind, TDICT_DENSE, TDICT_SUB_DICT, TDICT_LAZY_STACK)[variant / 3];
}

tdict_backing backing_of_variant(int variant)
{
    return TDICT_LIST_(tdict_backing, TDICT_HEAP, TDICT_SHM, TDICT_FILE)[variant % 3];
}

static tdict *as_sub_dict(const tdict *content, const tdict_place *place, tdict **parent)
{
    enum { MAX_ROWS = 16 };
    int64_t rows = tdict_batch_size(content).dims[0], backwards[MAX_ROWS + 1] = {0};
    ck_assert_int_le(rows, MAX_ROWS);
    for (int64_t i = 0; i < rows; i++)
        backwards[i] = rows - 1 - i;
    /* The parent has one row more, which the sub-dict does not see. */
    *parent = MADE(tdict_index_copy, content, TDICT_ROWS(backwards, rows + 1), place);
    return MADE(tdict_sub, *parent, TDICT_ROWS(backwards, rows));
}

static tdict *lazy_stack_of_rows(const tdict *content)
{
    tdict_list *rows = PIECES(tdict_unbind, content, 0);
    return MADE(tdict_lazy_stack, tdict_list_items(rows), tdict_list_size(rows), 0);
}

tdict *as_variant(const tdict *content, int variant, tdict **owner)
{
    const tdict_place *place = TDICT_OPTS(tdict_place, .backing = backing_of_variant(variant));
    tdict_kind kind = kind_of_variant(variant);
    tdict *td, *whole;
    if (kind == TDICT_SUB_DICT)
        td = as_sub_dict(content, place, &whole);
    else
        td = whole =
            MADE(tdict_clone, kind == TDICT_DENSE ? content : lazy_stack_of_rows(content), place);
    OK(tdict_unlock(whole));
    if (owner)
        *owner = whole;
    return td;
}

tdict *ramp_dict(tdict_shape batch, tdict_key key, tdict_shape features, double first)
{
    tdict *td = MADE(tdict_new, batch);
    add_ramp(td, key, TDICT_FLOAT32, features, first);
    return td;
}

tdict *dense_sample(void)
{
    tdict *td = ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 0);
    add_ramp(td, N_B, TDICT_INT64, TDICT_SHAPE(2), 10);
    return td;
}

tdict *sample(int variant)
{
    return as_variant(dense_sample(), variant, NULL);
}

void *address_of(const tdict *td, tdict_key key)
{
    tdict_array array;
    OK(tdict_peek(td, key, &array));
    return array.data;
}

enum { TEXT_BYTES = 2048 };

static char *new_text(void)
{
    return keep_text(calloc(TEXT_BYTES, 1));
}

#define APPEND(text, ...) snprintf((text) + strlen(text), TEXT_BYTES - strlen(text), __VA_ARGS__)

static char *append_shape(char *text, tdict_shape shape)
{
    APPEND(text, "[");
    for (int d = 0; d < shape.rank; d++)
        APPEND(text, "%s%" PRId64, d ? ", " : "", shape.dims[d]);
    APPEND(text, "]");
    return text;
}

const char *batch_text(const tdict *td)
{
    return append_shape(new_text(), tdict_batch_size(td));
}

const char *names_text(const tdict *td)
{
    char *text = new_text();
    for (int d = 0; d < tdict_batch_size(td).rank; d++) {
        const char *name = tdict_dim_name(td, d);
        APPEND(text, "%s%s", d ? " " : "", name ? name : "-");
    }
    return text;
}

const char *entry_text(const tdict *td, tdict_key key)
{
    tdict_entry_info info;
    OK(tdict_describe(td, key, &info));
    char *text = new_text();
    if (info.kind == TDICT_LEAF)
        APPEND(text, "%s ", tdict_dtype_name(info.dtype));
    else
        APPEND(text, "%s ", info.kind == TDICT_NESTED ? "dict" : "non-tensor");
    return append_shape(text, (tdict_shape){info.rank, info.shape});
}

const char *leaf_text(const tdict *td, tdict_key key)
{
    char *text = new_text();
    size_t count;
    double *values = read_values(td, key, &count);
    for (size_t i = 0; i < count; i++)
        APPEND(text, "%s%g", i ? " " : "", values[i]);
    free(values);
    return text;
}

static const char *listing(const tdict *td, unsigned flags, bool with_values)
{
    char *text = new_text();
    tdict_key_list *keys;
    OK(tdict_keys(td, flags, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_key key = tdict_key_list_at(keys, i);
        if (i)
            APPEND(text, "%s", with_values ? "; " : " ");
        for (size_t part = 0; part < key.count; part++)
            APPEND(text, "%s%s", part ? "/" : "", key.parts[part]);
        if (with_values)
            APPEND(text, ": %s", leaf_text(td, key));
    }
    tdict_key_list_release(keys);
    return text;
}

const char *keys_text(const tdict *td, unsigned flags)
{
    return listing(td, flags, false);
}

const char *contents_text(const tdict *td)
{
    return listing(td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, true);
}
