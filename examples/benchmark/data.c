/* The data sets, and ways to look at their bytes that do not go through the copy engine. */
#include "tdbench.h"

#include <stdlib.h>
#include <string.h>

enum { MANY_LEAVES = 900, WEIGHT_LEAVES = 100 };

static void add_float(tdict *row, tdict_key key, tdict_shape features)
{
    MUST(tdict_add(row, key, TDICT_FLOAT32, features));
}

static void add_a_b_done(tdict *row, int64_t width)
{
    add_float(row, TDICT_KEY("a"), TDICT_SHAPE(2 * width));
    add_float(row, TDICT_KEY("b"), TDICT_SHAPE(width));
    MUST(tdict_add(row, TDICT_KEY("done"), TDICT_BOOL, TDICT_SHAPE(width)));
}

/* Add the leaves of one row, and return how many rows there are. */
static int64_t describe_row(const settings *with, data_set which, tdict *row)
{
    char name[24];
    switch (which) {
    case WIDE:
        add_a_b_done(row, 100);
        return 1000L * with->scale;
    case NARROW:
        add_a_b_done(row, 1);
        return 100L * with->scale;
    case IMAGES:
        for (const char *letter = "abc"; *letter; letter++)
            add_float(row, TDICT_KEY((char[]){*letter, '\0'}), TDICT_SHAPE(3, 128, 128));
        return (with->large ? 5000L : with->quick ? 50L : 1000L) * with->scale;
    case MANY:
        for (int i = 0; i < MANY_LEAVES * with->scale; i++) {
            snprintf(name, sizeof name, "leaf%d", i);
            add_float(row, TDICT_KEY(name), TDICT_NO_DIMS);
        }
        return 16;
    case WEIGHTS:
        for (int i = 0; i < WEIGHT_LEAVES; i++) {
            snprintf(name, sizeof name, "layer%d", i);
            add_float(row, TDICT_KEY(name), TDICT_SHAPE(1024));
        }
        return (with->quick ? 25L : 250L) * with->scale;
    case CONTROL:
        add_float(row, TDICT_KEY("obs"), TDICT_SHAPE(17));
        add_float(row, TDICT_KEY("action"), TDICT_SHAPE(6));
        add_float(row, TDICT_KEY("next", "obs"), TDICT_SHAPE(17));
        add_float(row, TDICT_KEY("next", "reward"), TDICT_SHAPE(1));
        MUST(tdict_add(row, TDICT_KEY("next", "done"), TDICT_BOOL, TDICT_SHAPE(1)));
        return (with->quick ? 100000L : 1000000L) * with->scale;
    default:
        MUST(tdict_add(row, TDICT_KEY("obs"), TDICT_UINT8, TDICT_SHAPE(4, 84, 84)));
        MUST(tdict_add(row, TDICT_KEY("action"), TDICT_INT64, TDICT_NO_DIMS));
        add_float(row, TDICT_KEY("reward"), TDICT_NO_DIMS);
        return (with->quick ? 1000L : 50000L) * with->scale;
    }
}

tdict *make_data_set(const settings *with, data_set which, tdict_backing backing)
{
    const tdict_place *place = TDICT_OPTS(tdict_place, .backing = backing);
    tdict *row, *td;
    if (with->input) {
        MUST(tdict_clone(with->input, place, &td));
        return td;
    }
    MUST(tdict_new(TDICT_NO_DIMS, &row));
    int64_t rows = describe_row(with, which, row);
    MUST(tdict_empty_like(row, TDICT_SHAPE(rows), place, &td));
    tdict_release(row);
    restore_data_set(with, td);
    return td;
}

void restore_data_set(const settings *with, tdict *td)
{
    if (with->input)
        MUST(tdict_copy_(td, with->input));
    else
        fill_with_noise(td, 1);
}

static bool is_ragged(const tdict *td, tdict_key key)
{
    tdict_entry_info info;
    bool ragged = tdict_describe(td, key, &info) != TDICT_OK;
    for (int d = 0; !ragged && d < info.rank; d++)
        ragged = info.shape[d] < 0;
    return ragged;
}

/* The leaves of a saved dict, with one batch dim for all its rows. */
tdict *load_input(const char *path)
{
    tdict *saved, *leaves, *rows;
    tdict_key_list *list;
    MUST(tdict_open(path, NULL, &saved));
    MUST(tdict_keys(saved, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &list));
    size_t listed = tdict_key_list_size(list), count = 0;
    tdict_key *keys = allocate(listed, sizeof *keys);
    for (size_t i = 0; i < listed; i++)
        if (!is_ragged(saved, tdict_key_list_at(list, i)))
            keys[count++] = tdict_key_list_at(list, i);
    if (count < listed)
        fprintf(stderr, "tdbench: leaving out %zu ragged of %zu leaves\n", listed - count, listed);
    MUST(tdict_select(saved, keys, count, 0, &leaves));
    if (tdict_reshape_copy(leaves, TDICT_SHAPE(-1), NULL, &rows))
        die("%s: %s", path, tdict_last_error());
    if (!count || !tdict_batch_size(rows).dims[0])
        die("%s has no %s to time", path, count ? "rows" : "leaves");
    free(keys);
    tdict_key_list_release(list);
    tdict_release(leaves);
    tdict_release(saved);
    return rows;
}

raw_dict raw_of(const tdict *td)
{
    tdict_key_list *keys;
    MUST(tdict_keys(td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    raw_dict raw = {.count = tdict_key_list_size(keys), .rows = tdict_batch_size(td).dims[0]};
    raw.leaves = allocate(raw.count, sizeof *raw.leaves);
    for (size_t i = 0; i < raw.count; i++) {
        tdict_array array;
        MUST(tdict_peek(td, tdict_key_list_at(keys, i), &array));
        size_t bytes = tdict_dtype_size(array.dtype);
        for (int d = 1; d < array.rank; d++)
            bytes *= (size_t)array.shape[d];
        raw.leaves[i] = (raw_leaf){array.data, bytes, array.dtype == TDICT_BOOL};
        raw.row_bytes += bytes;
    }
    tdict_key_list_release(keys);
    return raw;
}

uint64_t next_random(uint64_t *state)
{
    uint64_t mixed = *state += 0x9E3779B97F4A7C15u;
    mixed = (mixed ^ mixed >> 31) * 0xD6E8FEB86659FD93u;
    return mixed ^ mixed >> 32;
}

/* No byte is zero, every float is finite, and every bool is true. */
void fill_with_noise(const tdict *td, uint64_t seed)
{
    raw_dict raw = raw_of(td);
    for (const raw_leaf *leaf = raw.leaves; leaf < raw.leaves + raw.count; leaf++) {
        size_t bytes = leaf->row_bytes * (size_t)raw.rows, at = 0;
        for (; !leaf->is_bool && at + 8 <= bytes; at += 8) {
            uint64_t word = (next_random(&seed) & 0x3F3F3F3F3F3F3F3Fu) | 0x0101010101010101u;
            memcpy(leaf->data + at, &word, sizeof word);
        }
        memset(leaf->data + at, 1, bytes - at);
    }
    free(raw.leaves);
}

static const char *row_of(const raw_leaf *leaf, int64_t row)
{
    return leaf->data + (size_t)row * leaf->row_bytes;
}

uint64_t hash_row(const raw_dict *raw, int64_t row)
{
    uint64_t hash = 0;
    for (const raw_leaf *leaf = raw->leaves; leaf < raw->leaves + raw->count; leaf++) {
        const char *bytes = row_of(leaf, row);
        size_t at = 0;
        for (uint64_t word; at + sizeof word <= leaf->row_bytes; at += sizeof word) {
            memcpy(&word, bytes + at, sizeof word);
            hash = hash * 31 + word;
        }
        for (; at < leaf->row_bytes; at++)
            hash = hash * 31 + (unsigned char)bytes[at];
    }
    return hash;
}

bool row_is_zero(const raw_dict *raw, int64_t row)
{
    for (const raw_leaf *leaf = raw->leaves; leaf < raw->leaves + raw->count; leaf++) {
        const char *bytes = row_of(leaf, row);
        if (leaf->row_bytes && (bytes[0] || memcmp(bytes, bytes + 1, leaf->row_bytes - 1) != 0))
            return false;
    }
    return true;
}

bool rows_match(const raw_dict *a, int64_t a_row, const raw_dict *b, int64_t b_row)
{
    if (a->count != b->count || a_row >= a->rows || b_row >= b->rows)
        return false;
    for (size_t i = 0; i < a->count; i++)
        if (a->leaves[i].row_bytes != b->leaves[i].row_bytes ||
            memcmp(row_of(&a->leaves[i], a_row), row_of(&b->leaves[i], b_row),
                   a->leaves[i].row_bytes) != 0)
            return false;
    return true;
}
