/* An embedding bag, and the lookups that await their gradients. */
#ifndef TDI_TRAIN_BAG_BAG_H
#define TDI_TRAIN_BAG_BAG_H

#include "base/shape.h"
#include "kernel/train/bag_run.h"
#include "train/ids.h"

#include <tdict/bag.h>
#include <tdict/dict.h>

/* The arguments of a forward pass, checked and on the host. Its entries are the ids that are not
 * padding. */
typedef struct tdi_bag_batch {
    tdi_dims shape; /* of the ids */
    int32_t bags, entries;
    int32_t *starts;
    int64_t *rows;      /* ids, or once a cache has been prepared, slots */
    float *weights;     /* or NULL */
    int32_t *positions; /* of the entries among the ids; NULL if the bag has no padding */
    tdi_storage *room;
} tdi_bag_batch;

struct tdict_bag {
    tdi_refs refs;
    tdict_cache *cache;     /* or NULL */
    tdict *rows;            /* the table, or the cache's slots */
    uint64_t table_version; /* of `rows`, when `weight` and `state` were last looked up */
    tdict_key weight_key, state_key;
    tdict_tensor *weight, *state;
    char why_no_state[256];
    int64_t ids, dim;
    int64_t padding; /* -1 for none */
    tdict_bag_mode mode;
    bool include_last_offset;

    /* Memory that each call leaves for the next. */
    tdi_bag_runner runner;
    tdi_storage *lists;                   /* on the host */
    tdi_storage *operand_copy, *products; /* on the same device as the rows */
    tdict_lookup *spare;
};

struct tdict_lookup {
    tdict_bag *bag;
    tdict_lookup *next_spare;
    bool pending; /* it awaits its gradient */
    tdi_bag_batch batch;
    tdi_storage *winners;

    tdi_ids ids;        /* without a cache, only the backward pass needs them */
    tdi_storage *slots; /* of the distinct ids, which are held while it is pending */
};

tdict_status tdi_bag_batch_read(const tdict_bag *bag, const tdict_array *ids,
                                const tdict_array *offsets, const tdict_array *weights,
                                tdi_bag_batch *batch);

/* Every pass starts with this, as the table may have moved or grown since the last. */
tdict_status tdi_bag_follow(tdict_bag *bag);

tdict_status tdi_lookup_new(tdict_bag *bag, tdict_lookup **out);

/* Fill in `ids`, unless that has been done. */
tdict_status tdi_lookup_find_distinct(tdict_lookup *lookup);

/* Mark it as no longer pending, and let its rows leave the cache. */
void tdi_lookup_end(tdict_lookup *lookup);

/* Whether the caller's array, which messages call `name`, has this shape and holds real numbers. */
tdict_status tdi_floats_check(const tdict_array *array, const char *name, tdict_shape shape,
                              bool will_write);

tdict_status tdi_array_copy(const tdict_array *dst, const tdict_array *src);

/* Describe row-major memory on `gpu`, or on the host. */
tdict_array tdi_packed_array(void *data, int gpu, tdict_dtype dtype, tdict_shape shape);

/* Set `usable` to `given`, of shape [bags, dim], if the kernels can use that as it is. Otherwise
 * set it to scratch memory of that shape, which the caller copies to or from. */
tdict_status tdi_bag_operand(tdict_bag *bag, const tdict_array *given, tdict_array *usable);

static inline tdi_rows tdi_rows_of(const tdict_array *array)
{
    return (tdi_rows){array->data, array->strides[0] * (int64_t)sizeof(float)};
}

static inline int tdi_gpu_of(const tdict_array *array)
{
    return array->device.type == TDICT_CUDA ? array->device.index : TDI_NO_GPU;
}

/* Take `count` items from the front of a block. It adds no padding, so take wider types first. */
static inline void *tdi_bump_alloc(char **room, int64_t count, size_t size)
{
    void *start = *room;
    *room += (size_t)count * size;
    return start;
}

#endif
