/* A set of slots whose lowest is found without a scan. It is a bitmap with summary layers, in which
 * each bit says whether a word of the layer below is non-zero. */
#ifndef TDI_TRAIN_CACHE_SLOT_SET_H
#define TDI_TRAIN_CACHE_SLOT_SET_H

#include <stdint.h>

typedef struct tdi_slot_set {
    int layers;
    uint64_t *layer[6];
    int64_t count;
} tdi_slot_set;

int64_t tdi_slot_set_bytes(int64_t slots);

/* An empty set, in that many bytes of zeros. */
tdi_slot_set tdi_slot_set_in(void *zeros, int64_t slots);

/* The slot must be absent for the first, and present for the second. */
void tdi_slot_set_add(tdi_slot_set *set, int64_t slot);
void tdi_slot_set_remove(tdi_slot_set *set, int64_t slot);

/* Remove the lowest `count`, which it must have, and list them in order. */
void tdi_slot_set_take(tdi_slot_set *set, int64_t count, int64_t *slots);

#endif
