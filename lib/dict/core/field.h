/* Keys, and the immutable description of an entry that all dicts of one structure share. */
#ifndef TDI_DICT_CORE_FIELD_H
#define TDI_DICT_CORE_FIELD_H

#include "base/shape.h"

#include <string.h>
#include <tdict/inspect.h>

/* One part of a key. */
typedef struct tdi_name {
    const char *text;
    size_t length;
} tdi_name;

/* Also serves, with only its name set, as the name of a dim. */
typedef struct tdi_field {
    tdi_name name; /* also ends with a NUL */
    uint32_t hash;
    tdict_entry_kind kind;
    tdict_dtype dtype; /* 0 unless a leaf */
    int16_t rank;      /* of the feature dims */
    uint16_t in_block; /* its offset in a tdi_field_block; 0 if it has memory of its own */
    int64_t row_bytes; /* of one element of the batch; a non-tensor entry counts cells */
    tdi_refs refs;
    int64_t features[];
} tdi_field;

/* Memory that fields made in a row share, which saves a malloc() and a free() for each. */
typedef struct tdi_field_block tdi_field_block;

/* `*block` starts as NULL, and is replaced when it is full. Without `block` the field is alone. */
tdict_status tdi_field_new_in(tdi_field_block **block, tdi_name name, tdict_entry_kind kind,
                              tdict_dtype dtype, tdict_shape features, tdi_field **out);

/* Call this when no more fields will be made in it. It is freed with its last field. */
void tdi_field_block_close(tdi_field_block *block);

static inline tdict_status tdi_field_new(tdi_name name, tdict_entry_kind kind, tdict_dtype dtype,
                                         tdict_shape features, tdi_field **out)
{
    return tdi_field_new_in(NULL, name, kind, dtype, features, out);
}

static inline tdi_field *tdi_field_retain(tdi_field *field)
{
    if (field)
        tdi_ref_add(&field->refs, 1);
    return field;
}

void tdi_field_release(tdi_field *field);

static inline tdict_shape tdi_features(const tdi_field *field)
{
    return tdi_shape_of(field->rank, field->features);
}

static inline bool tdi_rows_are_alike(const tdi_field *a, const tdi_field *b)
{
    return a == b || (a->dtype == b->dtype && tdi_same_shape(tdi_features(a), tdi_features(b)));
}

uint32_t tdi_name_hash(tdi_name name);

static inline bool tdi_same_name(tdi_name a, tdi_name b)
{
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

static inline tdi_name tdi_name_of(const char *text)
{
    return (tdi_name){text, strlen(text)};
}

static inline bool tdi_name_is(tdi_name name, const char *text)
{
    return tdi_same_name(name, tdi_name_of(text));
}

static inline bool tdi_name_starts_with(tdi_name name, tdi_name start)
{
    return name.length >= start.length && memcmp(name.text, start.text, start.length) == 0;
}

static inline bool tdi_name_ends_with(tdi_name name, const char *end)
{
    size_t length = strlen(end);
    return name.length >= length && memcmp(name.text + name.length - length, end, length) == 0;
}

static inline int tdi_name_order(tdi_name a, tdi_name b)
{
    int order = memcmp(a.text, b.text, TDI_MIN(a.length, b.length));
    return order ? order : TDI_COMPARE(a.length, b.length);
}

static inline tdict_status tdi_in_name(tdict_status status, tdi_name name)
{
    return tdi_in_key(status, name.text, name.length);
}

/* "a leaf", and so on, for messages. */
const char *tdi_kind_phrase(tdict_entry_kind kind);

#define tdi_wrong_kind(found, wanted)                                                              \
    tdi_fail(TDICT_E_KEY, "it is %s, where %s is needed", tdi_kind_phrase(found),                  \
             tdi_kind_phrase(wanted))
#define tdi_no_such_key() tdi_fail(TDICT_E_KEY, "no such key")

/* A key of one part or more. */
tdict_status tdi_key_check(tdict_key key);

static inline tdi_name tdi_key_first(tdict_key key)
{
    return (tdi_name){key.parts[0], key.lengths ? key.lengths[0] : strlen(key.parts[0])};
}

static inline tdict_key tdi_key_rest(tdict_key key)
{
    return (tdict_key){key.count - 1, key.parts + 1, key.lengths ? key.lengths + 1 : NULL};
}

/* These two are for a key of one part or more. */
static inline tdict_key tdi_key_parent(tdict_key key)
{
    return (tdict_key){key.count - 1, key.parts, key.lengths};
}

static inline tdi_name tdi_key_last(tdict_key key)
{
    return key.count == 1 ? tdi_key_first(key) : tdi_key_last(tdi_key_rest(key));
}

static inline bool tdi_same_key(tdict_key a, tdict_key b)
{
    if (a.count != b.count || !a.count)
        return a.count == b.count;
    return tdi_same_name(tdi_key_first(a), tdi_key_first(b)) &&
           tdi_same_key(tdi_key_rest(a), tdi_key_rest(b));
}

/* tdi_in_name() for every part of a key. */
static inline tdict_status tdi_in_path(tdict_status status, tdict_key key)
{
    if (status && key.count)
        return tdi_in_name(tdi_in_path(status, tdi_key_rest(key)), tdi_key_first(key));
    return status;
}

static inline tdict_key tdi_key_of(const tdi_name *name)
{
    return (tdict_key){1, &name->text, &name->length};
}

#endif
