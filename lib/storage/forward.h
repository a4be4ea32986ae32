/* Forwarding addresses. When a leaf moves, its old storage says where to, so that whatever still
 * refers to that can follow. They are only ever added, and so are read without a lock. */
#ifndef TDI_STORAGE_FORWARD_H
#define TDI_STORAGE_FORWARD_H

#include "storage/storage.h"

typedef struct tdi_forward {
    struct tdi_forward *_Atomic below[2]; /* a digital search tree over `from` and `start` */
    tdi_storage *from;                    /* a reference; NULL in that storage's own tree */
    int64_t start;                        /* of the whole leaf, in the old storage */
    int64_t first, bytes;                 /* of what has moved */
    tdi_storage *to;                      /* a reference, or NULL */
    int64_t offset;
    uint64_t number;      /* of the move, as tdi_move_count() counts them */
    atomic_bool dead_end; /* it has gone where nothing can follow */
} tdi_forward;

/* How dict/tensor/watch.c learns of a storage's fate. Either call may come on any thread. */
typedef struct tdi_storage_observer {
    void (*moved)(
        struct tdi_storage_observer *self); /* the storage has more forwards, or is sealed */
    void (*ended)(struct tdi_storage_observer *self); /* it is being destroyed */
} tdi_storage_observer;

static inline bool tdi_has_forwards(tdi_storage *storage)
{
    const tdi_storage *loaded = tdi_storage_if_loaded(storage);
    return loaded && atomic_load_explicit(&loaded->forward_count, memory_order_acquire);
}

/* The forward of the leaf that began at `start`, or NULL. */
const tdi_forward *tdi_forward_find(tdi_storage *storage, int64_t start);

/* The same in a tree that is kept apart from the storages, which have been loaded. */
const tdi_forward *tdi_forward_find_in(tdi_forward *_Atomic *tree, tdi_storage *storage,
                                       int64_t start);

/* Takes `forward` over. `tree` is NULL for that of the storage. A leaf that would have two
 * addresses becomes a dead end. */
void tdi_forward_add(tdi_forward *_Atomic *tree, tdi_storage *loaded, tdi_forward *forward);

/* For memory that nothing will read again, so that a write to it is refused and not lost. */
void tdi_storage_seal(tdi_storage *loaded);

/* With all that is below it. NULL is fine. */
void tdi_forward_free(tdi_forward *forward);

/* Grows with each forward in this process, which tells a holder of bare addresses to look again. */
uint64_t tdi_move_count(void);

#endif
