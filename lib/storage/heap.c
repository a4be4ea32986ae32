/* Private memory: our own, or the caller's. */
#include "storage/huge_pages.h"
#include "storage/storage.h"

#include <inttypes.h>
#include <sys/mman.h>

/* Below this malloc reuses freed blocks, which beats even huge page faults. */
enum { OWN_MAPPING_BYTES = 32 << 20 };

/* The kernel takes longer to clear new pages than we take to fill them. So once a mapping of the
 * same size is released twice running, as in a loop, it is kept for the next time round. */
static _Atomic(tdi_storage *) spare;
static _Atomic int64_t last_released;

static int64_t largest_spare(void)
{
    return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 16;
}

static void unmap(tdi_storage *storage)
{
    if (storage)
        munmap(storage->base, (size_t)storage->size);
    free(storage);
}

static bool advise(const tdi_storage *storage, int advice)
{
    return madvise(storage->base, (size_t)storage->size, advice) == 0;
}

static void destroy_block(tdi_storage *storage)
{
    int64_t size = storage->size;
    if (size < OWN_MAPPING_BYTES)
        free(storage);
    /* The kernel may take a spare's pages whenever it needs them, and a child gets none. */
    else if (atomic_exchange(&last_released, size) == size && size <= largest_spare() &&
             advise(storage, MADV_FREE) && advise(storage, MADV_WIPEONFORK))
        unmap(atomic_exchange(&spare, storage));
    else
        unmap(storage);
}

void tdi_heap_trim(void)
{
    unmap(atomic_exchange(&spare, NULL));
}

/* The data follows the struct. */
static tdi_storage *allocate_inline(int64_t size, bool zeroed, char **base)
{
    size_t total = sizeof(tdi_storage) + TDI_ALIGNMENT + (size_t)size;
    tdi_storage *self = zeroed ? calloc(1, total) : malloc(total);
    if (self)
        *base = (char *)(self + 1) + -(uintptr_t)(self + 1) % TDI_ALIGNMENT;
    return self;
}

static tdi_storage *allocate_mapped(int64_t size, bool zeroed, char **base)
{
    tdi_storage *kept = atomic_exchange(&spare, NULL);
    if (kept && kept->size == size && !zeroed && advise(kept, MADV_KEEPONFORK)) {
        *base = kept->base;
        return kept;
    }
    unmap(kept);
    TDI_AUTO_FREE tdi_storage *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *base = tdi_map_aligned(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *base == MAP_FAILED ? NULL : TDI_TAKE(self);
}

tdict_status tdi_heap_new(int64_t size, bool zeroed, tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = destroy_block};
    char *base = NULL;
    tdi_storage *self = size < OWN_MAPPING_BYTES ? allocate_inline(size, zeroed, &base)
                                                 : allocate_mapped(size, zeroed, &base);
    if (!self)
        return tdi_fail(TDICT_E_NO_MEMORY, "cannot allocate %" PRId64 " bytes", size);
    tdict_advise_huge_pages(base, size);
    *self = (tdi_storage){.base = base, .size = size, .fd = -1, .ops = &ops, .refs = 1};
    *out = self;
    return TDICT_OK;
}

typedef struct wrapped {
    tdi_storage storage;
    void (*release)(void *context);
    void *context;
} wrapped;

static void release_wrapped(tdi_storage *storage)
{
    wrapped *self = (wrapped *)storage;
    if (self->release)
        self->release(self->context);
    free(self);
}

tdict_status tdi_heap_wrap(void *data, bool read_only, void (*release)(void *), void *context,
                           tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = release_wrapped};
    wrapped *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    /* An empty array may have no address; pointer arithmetic still needs one. */
    char *base = data ? data : (void *)self;
    *self = (wrapped){
        .storage = {.base = base,
                    .read_only = read_only,
                    .borrowed = true,
                    .fd = -1,
                    .ops = &ops,
                    .refs = 1},
        .release = release,
        .context = context,
    };
    *out = &self->storage;
    return TDICT_OK;
}
