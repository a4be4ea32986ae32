#include "samples.h"

tdict *new_sample(double first)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(4), &td));
    add_ramp(td, OBS, TDICT_FLOAT32, TDICT_SHAPE(2), first);
    add_ramp(td, REWARD, TDICT_INT64, TDICT_NO_DIMS, first);
    MUST(tdict_set_string(td, TASK, "reach"));
    return td;
}

bool is_sample(const tdict *td, double first)
{
    AUTO tdict *expected = new_sample(first);
    return dicts_equal(td, expected);
}

tdict *new_bulk(int64_t bytes)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(2), &td));
    MUST(tdict_add(td, OBS, TDICT_FLOAT32, TDICT_SHAPE(bytes / 2 / (int64_t)sizeof(float))));
    return td;
}

/* Set byte by byte, since float8 cannot be converted to. */
static void add_every_dtype(tdict *td)
{
    for (tdict_dtype dtype = TDICT_BOOL; dtype <= TDICT_FLOAT8_E8M0FNU; dtype++) {
        tdict_key key = TDICT_KEY("dtypes", tdict_dtype_name(dtype));
        tdict_array leaf;
        MUST(tdict_add(td, key, dtype, TDICT_NO_DIMS));
        MUST(tdict_peek(td, key, &leaf));
        for (size_t i = 0; i < array_bytes(&leaf); i++)
            ((uint8_t *)leaf.data)[i] = (uint8_t)(dtype == TDICT_BOOL ? i % 2 : dtype + i);
    }
}

static void add_unlike_stack(tdict *td)
{
    enum { MEMBERS = 3 };
    tdict *members[MEMBERS];
    for (int i = 0; i < MEMBERS; i++) {
        MUST(tdict_new(TDICT_SHAPE(2), &members[i]));
        add_ramp(members[i], TDICT_KEY("ragged"), TDICT_INT16, TDICT_SHAPE(i + 1), 10 * i);
    }
    add_ramp(members[1], TDICT_KEY("own"), TDICT_FLOAT64, TDICT_NO_DIMS, 0.5);
    AUTO tdict *stack = NULL;
    MUST(tdict_lazy_stack(members, MEMBERS, 1, &stack));
    MUST(tdict_set_dict(td, TDICT_KEY("agents"), stack));
    for (int i = 0; i < MEMBERS; i++)
        tdict_release(members[i]);
}

tdict *new_menagerie(void)
{
    static const char *const odd_keys[] = {"", "..", "a/b c%", "観測", "🙂", "\"\\\n"};
    tdict *td;
    AUTO tdict *deeper = NULL, *bare = NULL;
    MUST(tdict_new(TDICT_SHAPE(2, 3), &td));
    add_every_dtype(td);
    add_unlike_stack(td);
    MUST(tdict_new(TDICT_SHAPE(2, 3, 2), &deeper));
    add_ramp(deeper, OBS, TDICT_FLOAT32, TDICT_NO_DIMS, 1);
    MUST(tdict_set_dict(td, TDICT_KEY("a", "deeper"), deeper));
    MUST(tdict_new(TDICT_SHAPE(2, 3), &bare));
    MUST(tdict_set_dict(td, TDICT_KEY("bare"), bare));
    MUST(tdict_add(td, TDICT_KEY("no elements"), TDICT_INT32, TDICT_SHAPE(0, 4)));
    for (int i = 0; i < COUNT(odd_keys); i++)
        add_ramp(td, TDICT_KEY(odd_keys[i]), TDICT_UINT8, TDICT_NO_DIMS, i);
    tdict_key with_nul = {1, (const char *[]){"nul\0inside"}, (size_t[]){10}};
    add_ramp(td, with_nul, TDICT_INT8, TDICT_NO_DIMS, -3);
    MUST(tdict_set_string(td, TASK, "pick \"up\" café"));
    MUST(tdict_set_json_per_element(td, TDICT_KEY("labels"),
                                    "[[\"cat\",null,1.5],[{\"a\":[true]},\"\",-7]]"));
    MUST(tdict_set_dim_names(td, (const char *[]){NULL, "time"}));
    return td;
}

tdict *new_many_leaves(int count)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(2), &td));
    for (int32_t i = 0; i < count; i++) {
        char name[16];
        int32_t values[] = {i, -i};
        snprintf(name, sizeof name, "k%d", i);
        MUST(tdict_add(td, TDICT_KEY(name), TDICT_INT32, TDICT_NO_DIMS));
        MUST(tdict_set_(td, TDICT_KEY(name), TDICT_ARRAY(values, TDICT_INT32, TDICT_SHAPE(2))));
    }
    return td;
}

void assert_many_leaves(const tdict *td, int count)
{
    for (int32_t i = 0; i < count; i++) {
        char name[16];
        tdict_array leaf;
        snprintf(name, sizeof name, "k%d", i);
        MUST(tdict_peek(td, TDICT_KEY(name), &leaf));
        const int32_t *values = leaf.data;
        REQUIRE(values[0] == i && values[1] == -i, "%s is %d, %d", name, values[0], values[1]);
    }
}

tdict *new_noise(int64_t rows, int64_t row_bytes)
{
    static uint64_t state = 1;
    tdict *td;
    tdict_array leaf;
    MUST(tdict_new(TDICT_SHAPE(rows), &td));
    MUST(tdict_add(td, OBS, TDICT_UINT8, TDICT_SHAPE(row_bytes)));
    MUST(tdict_peek(td, OBS, &leaf));
    for (int64_t i = 0; i < rows * row_bytes; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        ((uint8_t *)leaf.data)[i] = (uint8_t)(state >> 56);
    }
    return td;
}
