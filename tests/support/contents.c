#include "contents.h"

#include "base/crc32.h"

#include <inttypes.h>

size_t array_bytes(const tdict_array *array)
{
    size_t bytes = tdict_dtype_size(array->dtype);
    for (int d = 0; d < array->rank; d++)
        bytes *= (size_t)array->shape[d];
    return bytes;
}

uint32_t array_crc32(const tdict_array *row_major)
{
    return tdi_crc32(0, row_major->data, array_bytes(row_major));
}

uint32_t leaf_crc32(const tdict *td, tdict_key key)
{
    tdict_tensor *copy;
    MUST(tdict_get_copy(td, key, &copy));
    uint32_t crc = array_crc32(tdict_tensor_array(copy));
    tdict_tensor_release(copy);
    return crc;
}

static void print_level(const tdict *td, bool sorted, FILE *out);

static void print_entry(const tdict *td, tdict_key key, bool sorted, FILE *out)
{
    tdict_entry_info info;
    MUST(tdict_describe(td, key, &info));
    for (size_t i = 0; i < key.lengths[0]; i++)
        fputc(key.parts[0][i] ? key.parts[0][i] : '^', out);
    fputc('=', out);
    if (info.kind == TDICT_NESTED) {
        AUTO tdict *nested = NULL;
        MUST(tdict_get_dict(td, key, &nested));
        print_level(nested, sorted, out);
    } else if (info.kind == TDICT_LEAF) {
        for (int d = 0; d < info.rank; d++)
            fprintf(out, "%" PRId64 "x", info.shape[d]);
        fprintf(out, "%s:%08x", tdict_dtype_name(info.dtype), leaf_crc32(td, key));
    } else {
        char *json;
        tdict_status status = tdict_get_json(td, key, &json);
        /* The cells of a damaged file need not hold JSON. */
        REQUIRE(status == TDICT_OK || status == TDICT_E_FORMAT, "%s", tdict_last_error());
        fprintf(out, "%s:%s", info.per_element ? "each" : "all", json ? json : "damaged");
        tdict_string_free(json);
    }
    fputc(' ', out);
}

static int by_name(const void *left, const void *right)
{
    const tdict_key *a = left, *b = right;
    return a->lengths[0] != b->lengths[0] ? (int)a->lengths[0] - (int)b->lengths[0]
                                          : memcmp(a->parts[0], b->parts[0], a->lengths[0]);
}

static void print_entries(const tdict *td, bool sorted, FILE *out)
{
    tdict_key_list *list;
    MUST(tdict_keys(td, 0, &list));
    size_t count = tdict_key_list_size(list);
    tdict_key *keys = calloc(count + 1, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = tdict_key_list_at(list, i);
    if (sorted)
        qsort(keys, count, sizeof *keys, by_name);
    for (size_t i = 0; i < count; i++)
        print_entry(td, keys[i], sorted, out);
    free(keys);
    tdict_key_list_release(list);
}

static void print_level(const tdict *td, bool sorted, FILE *out)
{
    tdict_shape batch = tdict_batch_size(td);
    for (int d = 0; d < batch.rank; d++) {
        const char *name = tdict_dim_name(td, d);
        fprintf(out, "[%" PRId64 "%s]", batch.dims[d], name ? name : "");
    }
    int stack_dim = tdict_stack_dim(td);
    if (stack_dim >= 0) {
        fprintf(out, "stack%d(", stack_dim);
        for (int64_t i = 0; i < batch.dims[stack_dim]; i++) {
            AUTO tdict *member = NULL;
            MUST(tdict_member(td, i, &member));
            print_level(member, sorted, out);
        }
    } else {
        fputc('(', out);
        print_entries(td, sorted, out);
    }
    fputc(')', out);
}

void print_contents(const tdict *td, FILE *out)
{
    print_level(td, false, out);
}

static char *contents_of(const tdict *td, bool sorted)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    print_level(td, sorted, out);
    fclose(out);
    return text;
}

static void compare_contents(const tdict *td, const tdict *expected, bool sorted)
{
    AUTO_FREE char *found = contents_of(td, sorted), *wanted = contents_of(expected, sorted);
    ck_assert_msg(strcmp(found, wanted) == 0, "found %.1800s\nexpected %.1800s", found, wanted);
}

void assert_same_contents(const tdict *td, const tdict *expected)
{
    compare_contents(td, expected, false);
}

void assert_same_entries(const tdict *td, const tdict *expected)
{
    compare_contents(td, expected, true);
}
