#include "dict/field.h"

#include "base/utf8.h"

#include <sys/auxv.h>

/* Differs from run to run, so that a file cannot be made of keys that all collide. */
static uint64_t hash_seed(void)
{
    static _Atomic uint64_t seed;
    uint64_t value = atomic_load_explicit(&seed, memory_order_relaxed);
    if (TDI_UNLIKELY(!value)) {
        const void *random = (const void *)getauxval(AT_RANDOM); // NOLINT(*-no-int-to-ptr)
        uint32_t words[4] = {0};
        if (random)
            memcpy(words, random, sizeof words);
        seed = value = 1 | ((uint64_t)(words[0] ^ words[2]) << 32 | (words[1] ^ words[3]));
    }
    return value;
}

/* Folding the whole product keeps every bit of the result dependent on the seed. */
static uint64_t mix(uint64_t hash, uint64_t word)
{
    __uint128_t product = (__uint128_t)(hash ^ word) * 0x9E3779B97F4A7C15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

uint32_t tdi_name_hash(tdi_name name)
{
    uint64_t hash = hash_seed(), word, tail = name.length;
    size_t at = 0;
    for (; at + sizeof word <= name.length; at += sizeof word) {
        memcpy(&word, name.text + at, sizeof word);
        hash = mix(hash, word);
    }
    for (; at < name.length; at++)
        tail = tail << 8 | (unsigned char)name.text[at];
    return (uint32_t)mix(mix(hash, tail), 0);
}

tdict_status tdi_field_new(tdi_name name, tdict_entry_kind kind, tdict_dtype dtype,
                           tdict_shape features, tdi_field **out)
{
    if (name.length > TDICT_MAX_KEY_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "a name of %zu bytes is over the limit of %d", name.length,
                        TDICT_MAX_KEY_BYTES);
    if (!tdi_utf8_valid(name.text, name.length))
        return tdi_fail(TDICT_E_ARG, "the name is not valid UTF-8");
    TDI_TRY(tdi_shape_check(features, tdi_item_size(dtype)));
    size_t name_at = sizeof(tdi_field) + (size_t)features.rank * sizeof(int64_t);
    tdi_field *field = malloc(name_at + name.length + 1);
    if (!field)
        return tdi_no_memory();
    char *text = memcpy((char *)field + name_at, name.text, name.length);
    text[name.length] = '\0';
    *field = (tdi_field){
        .name = {text, name.length},
        .hash = tdi_name_hash(name),
        .kind = kind,
        .dtype = dtype,
        .rank = features.rank,
        .row_bytes = tdi_numel(features) * tdi_item_size(dtype),
        .refs = 1,
    };
    for (int d = 0; d < features.rank; d++)
        field->features[d] = features.dims[d];
    *out = field;
    return TDICT_OK;
}

void tdi_field_release(tdi_field *field)
{
    if (field && tdi_ref_drop(&field->refs, 1))
        free(field);
}

const char *tdi_kind_phrase(tdict_entry_kind kind)
{
    if (kind == TDICT_LEAF)
        return "a leaf";
    return kind == TDICT_NESTED ? "a nested dict" : "a non-tensor entry";
}

tdict_status tdi_key_check(tdict_key key)
{
    if (!key.count || !key.parts)
        return tdi_fail(TDICT_E_ARG, "the key has no parts");
    if (key.count > TDICT_MAX_DEPTH)
        return tdi_fail(TDICT_E_LIMIT, "a key of %zu parts is over the nesting limit of %d",
                        key.count, TDICT_MAX_DEPTH);
    for (size_t i = 0; i < key.count; i++)
        if (!key.parts[i])
            return tdi_fail(TDICT_E_ARG, "part %zu of the key is NULL", i);
    return TDICT_OK;
}
