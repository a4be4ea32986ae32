#include "optimizer_support.h"

void release_optimizer_at(tdict_optimizer **optimizer)
{
    tdict_optimizer_release(*optimizer);
}

void release_keys_at(tdict_key_list **keys)
{
    tdict_key_list_release(*keys);
}

tdict_key_list *leaf_keys(const tdict *td)
{
    tdict_key_list *keys;
    OK(tdict_keys(td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    return keys;
}

tdict_optimizer_opts defaults_of(tdict_algorithm algorithm)
{
    tdict_optimizer_opts opts = {.struct_size = sizeof opts};
    OK(tdict_optimizer_defaults(algorithm, &opts));
    return opts;
}

tdict_optimizer *new_optimizer(tdict *parameters, const tdict_optimizer_opts *opts)
{
    tdict_optimizer *optimizer;
    OK(tdict_optimizer_new(parameters, opts, &optimizer));
    return optimizer;
}

tdict_step_info take_step(tdict_optimizer *optimizer, const tdict *gradients)
{
    tdict_step_info info = {.struct_size = sizeof info};
    OK(tdict_optimizer_step(optimizer, gradients, &info));
    return info;
}

tdict *new_model(tdict_shape batch, int64_t width, tdict_dtype dtype, uint64_t seed)
{
    tdict *td;
    OK(tdict_new(batch, &td));
    OK(tdict_add(td, BODY, dtype, TDICT_SHAPE(3, width)));
    OK(tdict_add(td, BIAS, dtype, TDICT_SHAPE(3)));
    OK(tdict_add(td, HEAD, dtype, TDICT_SHAPE(37)));
    OK(tdict_add(td, TDICT_KEY("gain"), dtype, TDICT_NO_DIMS));
    OK(tdict_add(td, TDICT_KEY("empty"), dtype, TDICT_SHAPE(0, 2)));
    fill_randomly(td, seed);
    return td;
}

/* Room for a leaf's elements, to be freed. */
static tdict_array room_for(const tdict *td, tdict_key key, tdict_dtype dtype, size_t *count)
{
    tdict_entry_info info;
    OK(tdict_describe(td, key, &info));
    *count = 1;
    for (int d = 0; d < info.rank; d++)
        *count *= (size_t)info.shape[d];
    return tdict_array_of(calloc(*count + 1, sizeof(double)), dtype ? dtype : info.dtype,
                          (tdict_shape){info.rank, info.shape});
}

void fill_randomly(tdict *td, uint64_t seed)
{
    KEY_LIST *keys = leaf_keys(td);
    for (size_t i = 0, count; i < tdict_key_list_size(keys); i++) {
        tdict_array values = room_for(td, tdict_key_list_at(keys, i), TDICT_FLOAT32, &count);
        for (size_t at = 0; at < count; at++) {
            seed = seed * 6364136223846793005u + 1442695040888963407u;
            ((float *)values.data)[at] = ((float)(seed >> 56) - 128) / 128;
        }
        OK(tdict_set_(td, tdict_key_list_at(keys, i), &values));
        free(values.data);
    }
}

tdict *clone_of(const tdict *td, const tdict_place *place)
{
    tdict *copy;
    OK(tdict_clone(td, place, &copy));
    return copy;
}

tdict *state_of(const tdict_optimizer *optimizer)
{
    AUTO tdict *state = NULL;
    OK(tdict_optimizer_state(optimizer, &state));
    return clone_of(state, NULL);
}

void assert_same_bits(const tdict *a, const tdict *b)
{
    KEY_LIST *keys = leaf_keys(a);
    KEY_LIST *others = leaf_keys(b);
    ck_assert_uint_eq(tdict_key_list_size(keys), tdict_key_list_size(others));
    for (size_t i = 0, count; i < tdict_key_list_size(keys); i++) {
        tdict_key key = tdict_key_list_at(keys, i);
        tdict_array x = room_for(a, key, 0, &count), y = room_for(a, key, 0, &count);
        if (tdict_read(a, key, &x) || tdict_read(b, key, &y))
            ck_abort_msg("%s", tdict_last_error());
        if (memcmp(x.data, y.data, count * tdict_dtype_size(x.dtype)) != 0)
            ck_abort_msg("%s ... %s differs", key.parts[0], key.parts[key.count - 1]);
        free(x.data);
        free(y.data);
    }
}

void assert_state_is(const tdict_optimizer *optimizer, const tdict *state)
{
    AUTO tdict *now = NULL;
    OK(tdict_optimizer_state(optimizer, &now));
    assert_same_bits(now, state);
}

void assert_same_state(const tdict_optimizer *a, const tdict_optimizer *b)
{
    AUTO tdict *state = NULL;
    OK(tdict_optimizer_state(b, &state));
    assert_state_is(a, state);
}
