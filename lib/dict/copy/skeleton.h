/* Every new dict starts as a skeleton: real handles and tables whose leaves have no storage yet. An
 * arena then takes them all, a transaction fills it, and only then does it get its name. */
#ifndef TDI_DICT_COPY_SKELETON_H
#define TDI_DICT_COPY_SKELETON_H

#include "dict/arena/arena.h"
#include "dict/core/handle.h"

/* The room for a non-tensor value in a replay buffer or a queue, unless its place gives one. */
enum { TDI_DEFAULT_TEXT_BYTES = 63 };

/* What becomes of a key that only some of the dicts being merged have. */
typedef enum tdi_key_rule { TDI_DROP_KEY, TDI_REFUSE_KEY, TDI_KEEP_KEY } tdi_key_rule;

typedef enum tdi_text_rule {
    TDI_SAME_TEXT, /* the source's kind, room for its values, and the value if it has just one */
    TDI_ANY_TEXT,  /* the same, with room for any of those values at every element */
    TDI_RING_TEXT, /* as TDI_ANY_TEXT, but long values may lie in slots; see slots.h */
    TDI_NULL_TEXT  /* one null for the whole batch */
} tdi_text_rule;

typedef struct tdi_skeleton_opts {
    /* The skeleton's batch size is `head` and then the source's, less its first `replaced` dims. */
    tdi_dims head;
    tdi_field *names[TDICT_MAX_RANK]; /* of the head */
    int replaced;
    bool dense;            /* even stacks along a dim that is not replaced become dense */
    bool joins;            /* it is made of several dicts, so non-tensor entries are per element */
    bool keeps_attributes; /* it is a copy of the dict, and not a buffer or message */
    tdi_key_rule uncommon_keys;
    tdi_text_rule text;
    /* Entries for which this is true are left vacant, and sub-dicts empty. May be NULL. */
    bool (*omits)(const tdi_storage *storage, const void *context);
    const void *context;
} tdi_skeleton_opts;

/* Set the head to `batch`, in place of as many dims of `td`, whose names it takes. */
void tdi_skeleton_head(tdi_skeleton_opts *how, const tdict *td, tdict_shape batch);

/* `map` may be NULL. */
tdict_status tdi_skeleton_new(const tdict *td, const tdi_map *map, const tdi_skeleton_opts *how,
                              tdict **out);

/* Widen a dense skeleton to hold `td` too. It was made with the same `how`, with `joins` set. */
tdict_status tdi_skeleton_merge(tdict *skeleton, const tdict *td, const tdi_skeleton_opts *how);

/* Copy a dict: make the skeleton, give it an arena, fill it and publish it. */
tdict_status tdi_copy_as(const tdict *td, const tdi_map *map, const tdi_skeleton_opts *how,
                         const tdict_place *place, tdict **out);

/* tdict_empty_like(), whose leaves may be dirty unless `zeroed`. */
tdict_status tdi_new_like(const tdict *td, tdict_shape batch_size, const tdict_place *place,
                          bool zeroed, tdict **out);

#endif
