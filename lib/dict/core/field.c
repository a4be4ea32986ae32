#include "dict/core/field.h"

#include "base/entropy.h"
#include "base/utf8.h"

/* Differs from run to run, so that a file cannot be made of keys that all collide. */
static uint64_t hash_seed(void)
{
    static _Atomic uint64_t seed;
    uint64_t value = atomic_load_explicit(&seed, memory_order_relaxed);
    if (TDI_UNLIKELY(!value))
        seed = value = 1 | tdi_exec_entropy();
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

/* Small, since one field that outlives the others keeps it all. */
enum { BLOCK_BYTES = 2048, LARGEST_IN_BLOCK = BLOCK_BYTES / 8 };

struct tdi_field_block {
    /* BLOCK_BYTES while it is open, less the fields released, so that making a field needs no
     * atomic operation. */
    tdi_refs refs;
    uint16_t used, fields;
};

_Static_assert(sizeof(tdi_field_block) % _Alignof(tdi_field) == 0, "fields follow it");

static void drop_block(tdi_field_block *block, size_t count)
{
    if (tdi_ref_drop(&block->refs, count))
        free(block);
}

void tdi_field_block_close(tdi_field_block *block)
{
    if (block)
        drop_block(block, BLOCK_BYTES - block->fields);
}

static tdi_field *allocate(tdi_field_block **open, size_t bytes, uint16_t *offset)
{
    if (!open || bytes > LARGEST_IN_BLOCK)
        return malloc(bytes);
    if (!*open || (*open)->used + bytes > BLOCK_BYTES) {
        tdi_field_block_close(*open);
        if (!(*open = malloc(BLOCK_BYTES)))
            return NULL;
        **open = (tdi_field_block){.refs = BLOCK_BYTES, .used = sizeof **open};
    }
    tdi_field_block *block = *open;
    *offset = block->used;
    block->used += TDI_ROUND_UP(bytes, _Alignof(tdi_field));
    block->fields++;
    return (tdi_field *)((char *)block + *offset);
}

tdict_status tdi_field_new_in(tdi_field_block **block, tdi_name name, tdict_entry_kind kind,
                              tdict_dtype dtype, tdict_shape features, tdi_field **out)
{
    if (name.length > TDICT_MAX_KEY_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "a name of %zu bytes is over the limit of %d", name.length,
                        TDICT_MAX_KEY_BYTES);
    if (!tdi_utf8_valid(name.text, name.length))
        return tdi_fail(TDICT_E_ARG, "the name is not valid UTF-8");
    TDI_TRY(tdi_shape_check(features, tdi_item_size(dtype)));
    size_t name_at = sizeof(tdi_field) + (size_t)features.rank * sizeof(int64_t);
    uint16_t offset = 0;
    tdi_field *field = allocate(block, name_at + name.length + 1, &offset);
    if (!field)
        return tdi_no_memory();
    char *text = memcpy((char *)field + name_at, name.text, name.length);
    text[name.length] = '\0';
    *field = (tdi_field){
        .name = {text, name.length},
        .hash = tdi_name_hash(name),
        .kind = kind,
        .dtype = dtype,
        .rank = (int16_t)features.rank,
        .in_block = offset,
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
    if (!field || !tdi_ref_drop(&field->refs, 1))
        return;
    if (field->in_block)
        drop_block((tdi_field_block *)((char *)field - field->in_block), 1);
    else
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
