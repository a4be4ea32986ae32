/* Reference-counted bytes, wherever they are. */
#ifndef TDI_STORAGE_STORAGE_H
#define TDI_STORAGE_STORAGE_H

#include "base/device.h"

#include <tdict/backing.h>

/* The first bytes of every arena that other processes can open. */
#define TDI_MAGIC "\x89TDICT\r\n"
enum { TDI_MAGIC_BYTES = 8, TDI_ALIGNMENT = 64 };

typedef struct tdi_storage tdi_storage;

typedef struct tdi_storage_ops {
    void (*destroy)(tdi_storage *storage);
    tdict_status (*publish)(tdi_storage *storage, bool durable); /* may be NULL */
    tdict_status (*flush)(tdi_storage *storage);                 /* may be NULL */
    tdict_status (*load)(tdi_storage *storage);                  /* if `base` is NULL */
} tdi_storage_ops;

struct tdi_storage {
    char *base; /* NULL in a stand-in for storage that is made on first use, as `loaded` */
    tdi_storage *_Atomic loaded;
    struct tdi_forward *_Atomic forwards; /* of the whole leaves that have moved out */
    /* 1 for all of those, plus 1 for each forward that an ancestor has. */
    atomic_size_t forward_count;
    /* Added to an address, this gives a number that is the same in every mapping of one file, so
     * that overlap can be seen across mappings. 0 for host memory that has one address only. On a
     * GPU it is tdi_gpu_alias(), which is how the copy engine learns of that at no cost. */
    uintptr_t alias;
    atomic_bool mapped_twice; /* its file has, or had, another mapping in this process */
    bool read_only;
    bool shares_writes; /* with forked children and whoever else maps it */
    bool leased;        /* its descriptor holds a lock that keeps the bytes as they are */
    bool borrowed;      /* the caller's memory */
    tdict_backing backing;
    tdict_device device;
    atomic_int fd;                   /* -1 if none is kept */
    const struct tdi_origin *origin; /* NULL if the storage is simply all of `fd` */
    char *_Atomic cow_alias;         /* see tdi_storage_cow_alias() */
    int64_t size;
    _Atomic int64_t filled; /* if not 0, a leaf that ends here may grow into the rest */
    struct tdi_padding *_Atomic padding; /* of an arena that has any */
    atomic_uint locked_in;               /* the tdi_fork_generation() that locked its pages, or 0 */
    tdi_storage *mapping; /* if another has mapped these pages, and keeps them locked for longer */
    struct tdict_transfer *last_use; /* the end of the transfers that use it */
    struct tdi_storage_observer *_Atomic observer;
    const tdi_storage_ops *ops;
    tdi_refs refs;
};

/* The aliases of files are multiples of the page size, which leaves these bits free. */
enum { TDI_GPU_BITS = 0xFF };

static inline uintptr_t tdi_gpu_alias(int gpu)
{
    return (uintptr_t)gpu + 1;
}

/* TDI_NO_GPU for host memory. */
static inline int tdi_gpu_in(uintptr_t alias)
{
    return (int)(alias & TDI_GPU_BITS) - 1;
}

/* In ascending order, the ends of an arena's leaves that are not multiples of TDI_ALIGNMENT. */
typedef struct tdi_padding {
    size_t count;
    int64_t starts[];
} tdi_padding;

/* How many bytes from `offset` on belong to no leaf. */
int64_t tdi_padding_at(const tdi_storage *storage, int64_t offset);

/* Whether an arena there has a header, and can be reached by other processes. */
static inline bool tdi_is_mapped(tdict_backing backing)
{
    return backing == TDICT_SHM || backing == TDICT_FILE;
}

/* Private memory of the same kind: pinned, on the same device, or else the heap. */
static inline tdict_place tdi_place_like(const tdi_storage *storage)
{
    return (tdict_place){.struct_size = sizeof(tdict_place),
                         .backing = tdi_is_mapped(storage->backing) ? TDICT_HEAP : storage->backing,
                         .device = storage->device};
}

/* TDICT_E_STATE if other processes may be using it, since they would not follow. */
tdict_status tdi_check_private(const tdi_storage *storage, const char *verb);

static inline tdi_storage *tdi_storage_retain(tdi_storage *storage)
{
    tdi_ref_add(&storage->refs, 1);
    return storage;
}

TDI_SHARED void tdi_storage_destroy(tdi_storage *storage);

/* Unlike tdi_ref_drop(), this always counts down to 0, by which tdi_find_mapping() knows that a
 * mapping is being destroyed. */
static inline void tdi_storage_drop(tdi_storage *storage, size_t references)
{
    if (storage &&
        atomic_fetch_sub_explicit(&storage->refs, references, memory_order_acq_rel) == references)
        tdi_storage_destroy(storage);
}

static inline void tdi_storage_release_at(tdi_storage **storage)
{
    tdi_storage_drop(*storage, 1);
}

#define TDI_AUTO_STORAGE TDI_CLEANUP(tdi_storage_release_at)

/* The storage that has the bytes; NULL if it has yet to be loaded. */
static inline tdi_storage *tdi_storage_if_loaded(tdi_storage *storage)
{
    return TDI_LIKELY(storage->base) ? storage : storage->loaded;
}

static inline tdict_status tdi_storage_load(tdi_storage *storage)
{
    return tdi_storage_if_loaded(storage) ? TDICT_OK : storage->ops->load(storage);
}

/* For `load`: hand over a reference. Several threads may load at once; the first to finish wins. */
static inline void tdi_storage_set_loaded(tdi_storage *stand_in, tdi_storage *loaded)
{
    tdi_storage *none = NULL;
    if (!atomic_compare_exchange_strong(&stand_in->loaded, &none, loaded))
        tdi_storage_drop(loaded, 1);
}

/* Check a caller's place, which may be NULL, and bring it to this release's size. */
tdict_status tdi_place_read(const tdict_place *given, tdict_place *place);
tdict_status tdi_access_check(tdict_access access);

/* The same for `what`, of which a private copy would be no use. */
tdict_status tdi_shared_access_check(tdict_access access, const char *what);

/* New storage, which has no name until it is published. It may be dirty unless `zeroed` is set. */
tdict_status tdi_storage_new(const tdict_place *place, int64_t size, bool zeroed,
                             tdi_storage **out);

/* Give new storage its name or path. `durable` waits for the disk first. */
static inline tdict_status tdi_storage_publish(tdi_storage *storage, bool durable)
{
    return storage->ops->publish ? storage->ops->publish(storage, durable) : TDICT_OK;
}

static inline tdict_status tdi_storage_flush(tdi_storage *storage)
{
    return storage->ops->flush ? storage->ops->flush(storage) : TDICT_OK;
}

TDI_SHARED tdict_status tdi_heap_new(int64_t size, bool zeroed, tdi_storage **out);

/* Unmap the large block that the heap may have kept for reuse. */
void tdi_heap_trim(void);
tdict_status tdi_heap_wrap(void *data, bool read_only, void (*release)(void *), void *context,
                           tdi_storage **out);

/* The last `hole` bytes of a segment or file are left without blocks. A nameless segment that
 * `grows` stays out of /dev/shm, whose limit it might meet later. */
tdict_status tdi_shm_new(const tdict_place *place, int64_t size, int64_t hole, bool grows,
                         tdi_storage **out);

/* Say what to do if reserving room in a segment found /dev/shm full. Returns its argument. */
tdict_status tdi_shm_explain(tdict_status reserved);
tdict_status tdi_shm_attach(const char *name, tdict_access access, tdi_storage **out);

tdict_status tdi_file_new(const tdict_place *place, int64_t size, int64_t hole, tdi_storage **out);
/* Memory that the disk backs, and that takes no descriptor. */
tdict_status tdi_scratch_file_new(int64_t size, tdi_storage **out);
/* Let a new, nameless file keep what it has been given, out of this process's resident memory and
 * with no descriptor. Later writes are copy-on-write, so a fork does not share them. */
tdict_status tdi_file_make_private(tdi_storage *file);
/* Map the whole of a file, with a descriptor of its own. */
tdict_status tdi_file_attach(int fd, tdict_access access, tdict_backing backing, tdi_storage **out);
/* The same, but with no descriptor if a path leads to the file. */
tdict_status tdi_file_open(int fd, tdict_access access, tdi_storage **out);
/* The descriptor of a mapped segment or file, which is kept from now on. */
tdict_status tdi_storage_fd(tdi_storage *storage, int *out);
/* TDICT_SHM or TDICT_FILE, going by the file system. */
tdict_backing tdi_backing_of_fd(int fd);

/* The segment or file of ours that is mapped at `address`, if any. The caller must know that the
 * address stays valid, as no reference is taken. */
tdi_storage *tdi_storage_containing(const void *address);

/* Whether it can carry descriptors. */
tdict_status tdi_socket_check(int socket);
tdict_status tdi_socket_send_fd(int socket, int fd);
tdict_status tdi_socket_receive_fd(int socket, int *fd);

#endif
