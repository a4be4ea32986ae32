/* Private memory: our own, or the caller's. */
#include "storage/storage.h"

#include <inttypes.h>
#include <sys/mman.h>

enum {
    HUGE_PAGE = 2 << 20,
    /* Below this malloc reuses freed blocks, which beats even huge page faults. */
    OWN_MAPPING_BYTES = 32 << 20
};

typedef struct block {
    tdi_storage storage;
    void *mapping;
    size_t mapping_size;
} block;

static void destroy_block(tdi_storage *storage)
{
    block *self = (block *)storage;
    if (self->mapping)
        munmap(self->mapping, self->mapping_size);
    free(self);
}

static char *align_up(void *pointer, uintptr_t unit)
{
    return (char *)pointer + (-(uintptr_t)pointer & (unit - 1));
}

static void ask_for_huge_pages(char *data, int64_t size)
{
    char *first = align_up(data, HUGE_PAGE);
    madvise(first, (size_t)(data + size - first) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

static block *allocate_inline(int64_t size, bool zeroed)
{
    size_t total = sizeof(block) + TDI_ALIGNMENT + (size_t)size;
    block *self = zeroed ? calloc(1, total) : malloc(total);
    if (self)
        *self = (block){.storage.base = align_up(self + 1, TDI_ALIGNMENT)};
    return self;
}

static block *allocate_mapped(int64_t size)
{
    block *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->mapping_size = (size_t)size + HUGE_PAGE;
    self->mapping =
        mmap(NULL, self->mapping_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (self->mapping == MAP_FAILED) {
        free(self);
        return NULL;
    }
    self->storage.base = align_up(self->mapping, HUGE_PAGE);
    return self;
}

tdict_status tdi_heap_new(int64_t size, bool zeroed, tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = destroy_block};
    block *self = size < OWN_MAPPING_BYTES ? allocate_inline(size, zeroed) : allocate_mapped(size);
    if (!self)
        return tdi_fail(TDICT_E_NO_MEMORY, "cannot allocate %" PRId64 " bytes", size);
    char *base = self->storage.base;
    if (size >= 2 * (int64_t)HUGE_PAGE)
        ask_for_huge_pages(base, size);
    self->storage = (tdi_storage){.base = base, .size = size, .fd = -1, .ops = &ops, .refs = 1};
    *out = &self->storage;
    return TDICT_OK;
}

typedef struct loan {
    tdi_storage storage;
    void (*release)(void *context);
    void *context;
} loan;

static void return_loan(tdi_storage *storage)
{
    loan *self = (loan *)storage;
    if (self->release)
        self->release(self->context);
    free(self);
}

tdict_status tdi_heap_wrap(void *data, bool read_only, void (*release)(void *), void *context,
                           tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = return_loan};
    loan *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    /* An empty array may have no address; pointer arithmetic still needs one. */
    char *base = data ? data : (void *)self;
    *self = (loan){
        .storage = {.base = base, .read_only = read_only, .fd = -1, .ops = &ops, .refs = 1},
        .release = release,
        .context = context,
    };
    *out = &self->storage;
    return TDICT_OK;
}
