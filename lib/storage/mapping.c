#include "storage/mapping.h"

#include "base/quota.h"
#include "storage/huge_pages.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <pthread.h>
#include <search.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>

/* Smaller requests skip the look at memory limits, which costs more than they do. */
enum { CHECKED_MEMORY_BYTES = 4 << 20, SMALLEST_STEP = 64 << 10, STAT_BLOCK = 512 };

tdict_backing tdi_backing_of_fd(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 && system.f_type == TMPFS_MAGIC ? TDICT_SHM : TDICT_FILE;
}

/* INT64_MAX for a file system without a size, such as that of memfds. */
static int64_t free_bytes(int fd)
{
    struct statfs system;
    if (TDI_RETRY(fstatfs(fd, &system)) || !system.f_blocks)
        return INT64_MAX;
    return (int64_t)system.f_bavail * (system.f_frsize ? system.f_frsize : system.f_bsize);
}

static tdict_status no_space(int fd, int64_t wanted)
{
    return tdi_fail(TDICT_E_NO_SPACE, "no space for %" PRId64 " bytes: %" PRId64 " are free",
                    wanted, free_bytes(fd));
}

/* Asking first spares other programs a moment with a full disk, and this one the OOM killer. */
tdict_status tdi_check_room(int fd, int64_t wanted)
{
    if (wanted > free_bytes(fd))
        return no_space(fd, wanted);
    if (wanted < CHECKED_MEMORY_BYTES || tdi_backing_of_fd(fd) != TDICT_SHM)
        return TDICT_OK;
    int64_t room = tdi_memory_room("");
    if (wanted > room)
        return tdi_fail(TDICT_E_NO_MEMORY,
                        "%" PRId64 " bytes of shared memory are more than the %" PRId64
                        " that the machine or cgroup has left; a file can be larger than RAM",
                        wanted, room);
    return TDICT_OK;
}

/* Returns an errno. An interrupted call is undone, so a fast timer calls for shorter steps. */
static int allocate_blocks(int fd, int mode, int64_t offset, int64_t size)
{
    for (int64_t done = 0, step = size; done < size;) {
        int64_t length = TDI_MIN(step, size - done);
        if (fallocate(fd, mode, offset + done, length) == 0)
            done += length;
        else if (errno == EINTR)
            step = TDI_MAX(step / 2, SMALLEST_STEP);
        else
            return errno;
    }
    return 0;
}

static tdict_status reservation_status(int fd, int error, int64_t wanted)
{
    if (error == ENOSPC)
        return no_space(fd, wanted);
    return error ? tdi_fail_os(error, "cannot reserve %" PRId64 " bytes", wanted) : TDICT_OK;
}

tdict_status tdi_check_file_size(int64_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && (rlim_t)size > limit.rlim_cur)
        return tdi_fail(TDICT_E_LIMIT,
                        "%" PRId64 " bytes are over the file size limit of %ju (ulimit -f)", size,
                        (uintmax_t)limit.rlim_cur);
    return TDICT_OK;
}

static bool suits_huge_pages(int fd, int64_t size)
{
    return size >= TDI_WORTH_HUGE_PAGES && tdi_backing_of_fd(fd) == TDICT_SHM;
}

static tdict_status prepare_end(int fd, int64_t offset, int64_t size)
{
    TDI_TRY(tdi_check_file_size(offset + size));
    TDI_TRY(tdi_check_room(fd, size));
    if (suits_huge_pages(fd, size) && !ftruncate(fd, offset + size))
        tdi_preallocate_huge_pages(fd, offset, size);
    return TDICT_OK;
}

tdict_status tdi_reserve_to_stream(int fd, int64_t size)
{
    TDI_TRY(prepare_end(fd, 0, size));
    int error = allocate_blocks(fd, FALLOC_FL_KEEP_SIZE, 0, size);
    return reservation_status(fd, error == ENOSPC || error == EDQUOT ? error : 0, size);
}

tdict_status tdi_reserve_end(int fd, int64_t offset, int64_t size)
{
    TDI_TRY(prepare_end(fd, offset, size));
    int error = allocate_blocks(fd, 0, offset, size);
    /* The C library can reserve by writing, which is safe while nobody else uses these bytes. */
    if (error == EOPNOTSUPP) {
        do
            error = posix_fallocate(fd, offset, size);
        while (error == EINTR);
    }
    return reservation_status(fd, error, size);
}

tdict_status tdi_reserve_new(int fd, int64_t size, int64_t hole)
{
    if (!hole || hole < size)
        TDI_TRY(tdi_reserve_end(fd, 0, size - hole));
    if (!hole)
        return TDICT_OK;
    TDI_TRY(tdi_check_file_size(size));
    return reservation_status(fd, TDI_RETRY(ftruncate(fd, size)) ? errno : 0, size);
}

tdict_status tdi_reserve_within(int fd, int64_t offset, int64_t size)
{
    int error = allocate_blocks(fd, FALLOC_FL_KEEP_SIZE, offset, size);
    return reservation_status(fd, error == EOPNOTSUPP ? 0 : error, size);
}

tdict_status tdi_reserve_unused(int fd, int64_t offset, int64_t size)
{
    int64_t aligned = TDI_ROUND_UP(offset, TDI_HUGE_PAGE);
    TDI_TRY(tdi_check_room(fd, size));
    if (suits_huge_pages(fd, size))
        tdi_preallocate_huge_pages(fd, aligned, offset + size - aligned);
    return tdi_reserve_within(fd, offset, size);
}

static int64_t bytes_in_holes(const struct stat *file)
{
    return TDI_MAX(file->st_size - file->st_blocks * STAT_BLOCK, 0);
}

tdict_status tdi_reserve_holes(const tdi_storage *storage, int64_t hole)
{
    TDI_AUTO_CLOSE int fd = -1;
    struct stat file;
    if (tdi_has_path(storage) && !stat(storage->origin->path, &file) && !bytes_in_holes(&file))
        return TDICT_OK;
    TDI_TRY(tdi_storage_open(storage, &fd));
    TDI_TRY(tdi_stat_regular(fd, &file));
    file.st_size = storage->size - hole;
    TDI_TRY(tdi_check_room(fd, bytes_in_holes(&file)));
    return tdi_reserve_within(fd, 0, file.st_size);
}

void tdi_punch_hole(char *from, char *to)
{
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    from += -(uintptr_t)from % page;
    to -= (uintptr_t)to % page;
    if (from < to)
        madvise(from, (size_t)(to - from), MADV_REMOVE);
}

tdict_status tdi_stat_regular(int fd, struct stat *file)
{
    if (TDI_RETRY(fstat(fd, file)))
        return tdi_fail_os(errno, "cannot examine descriptor %d", fd);
    return S_ISREG(file->st_mode) ? TDICT_OK : tdi_fail(TDICT_E_FORMAT, "not a regular file");
}

tdict_status tdi_read_exactly(int fd, void *data, int64_t size)
{
    for (int64_t done = 0; done < size;) {
        ssize_t count =
            TEMP_FAILURE_RETRY(pread(fd, (char *)data + done, (size_t)(size - done), done));
        if (count <= 0)
            return count ? tdi_fail_os(errno, "cannot read")
                         : tdi_fail(TDICT_E_FORMAT, "the file shrank while it was being read");
        done += count;
    }
    return TDICT_OK;
}

/* A made-up address for the file's first byte. Two files that collide only cost a needless
 * temporary in a copy between them. */
static uintptr_t file_address(const struct stat *file)
{
    uint64_t hash = (file->st_ino ^ (uint64_t)file->st_dev << 40) * 0x9E3779B97F4A7C15u;
    return (hash >> 2 | 1ull << 63) & ~0xFFFull;
}

/* Hashed by file, and in a tree by address. */
static tdi_mapping *all_mappings[1024];
static void *by_address;
static _Atomic int64_t mapping_count;
static pthread_mutex_t all_mappings_mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock_list_now(void)
{
    pthread_mutex_lock(&all_mappings_mutex);
}

static void unlock_list(void)
{
    pthread_mutex_unlock(&all_mappings_mutex);
}

static void guard_fork(void)
{
    pthread_atfork(lock_list_now, unlock_list, unlock_list);
}

static void lock_list(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_fork);
    lock_list_now();
}

static uintptr_t file_address_of(const tdi_mapping *self)
{
    return (uintptr_t)self->storage.base + self->storage.alias;
}

static tdi_mapping **bucket_for(uintptr_t address)
{
    return &all_mappings[(address >> 32) % TDI_COUNT(all_mappings)];
}

/* Mappings that overlap compare equal, so that a search finds the one around an address. */
static int compare_addresses(const void *left, const void *right)
{
    const tdi_storage *a = left, *b = right;
    if ((uintptr_t)a->base + (uintptr_t)a->size <= (uintptr_t)b->base)
        return -1;
    return (uintptr_t)b->base + (uintptr_t)b->size <= (uintptr_t)a->base;
}

static bool add_to_list(tdi_mapping *self)
{
    lock_list();
    if (!tsearch(self, &by_address, compare_addresses))
        return unlock_list(), false;
    self->link = bucket_for(file_address_of(self));
    self->next = *self->link;
    for (tdi_mapping *other = self->next; other && !self->storage.mapped_twice; other = other->next)
        if (file_address_of(other) == file_address_of(self))
            self->storage.mapped_twice = other->storage.mapped_twice = true;
    if (self->next)
        self->next->link = &self->next;
    *self->link = self;
    mapping_count++;
    unlock_list();
    return true;
}

static void remove_from_list(const tdi_mapping *self)
{
    lock_list();
    *self->link = self->next;
    if (self->next)
        self->next->link = self->link;
    tdelete(self, &by_address, compare_addresses);
    mapping_count--;
    unlock_list();
}

double tdi_share_of_mappings(void)
{
    enum { SURELY_ALLOWED = 16384 };
    static _Atomic int64_t limit;
    if (mapping_count > SURELY_ALLOWED && !limit)
        limit = tdi_max_mappings();
    return limit ? (double)mapping_count / (double)limit : 0;
}

tdi_storage *tdi_storage_containing(const void *address)
{
    lock_list();
    tdi_storage **node =
        tfind(&(tdi_storage){.base = (char *)address, .size = 1}, &by_address, compare_addresses);
    tdi_storage *found = node ? *node : NULL;
    unlock_list();
    return found;
}

void tdi_each_mapping(void (*visit)(tdi_mapping *mapping))
{
    lock_list();
    for (size_t bucket = 0; bucket < TDI_COUNT(all_mappings); bucket++)
        for (tdi_mapping *at = all_mappings[bucket]; at; at = at->next)
            visit(at);
    unlock_list();
}

static bool retain_unless_dying(tdi_storage *storage)
{
    size_t refs = storage->refs;
    while (refs && !atomic_compare_exchange_weak(&storage->refs, &refs, refs + 1))
        continue;
    return refs;
}

void tdi_mapping_register(tdi_storage *storage)
{
    lock_list();
    ((tdi_mapping *)storage)->registered = true;
    unlock_list();
}

tdi_storage *tdi_find_mapping(const tdi_file_id *id, tdi_suits_fn *suits, const void *context)
{
    uintptr_t address = file_address(&(struct stat){.st_dev = id->device, .st_ino = id->inode});
    tdi_storage *found = NULL;
    lock_list();
    for (tdi_mapping *at = *bucket_for(address); at && !found; at = at->next) {
        tdi_storage *it = &at->storage;
        if (at->registered && file_address_of(at) == address && suits(it, context) &&
            retain_unless_dying(it))
            found = it;
    }
    unlock_list();
    return found;
}

static tdict_status mmap_failure(int error, int64_t size)
{
    if (error == ENOMEM)
        return tdi_fail(TDICT_E_NO_MEMORY,
                        "cannot map %" PRId64 " bytes: out of address space (ulimit -v) or of "
                        "mappings (vm.max_map_count is %" PRId64 ")",
                        size, tdi_max_mappings());
    return tdi_fail_os(error, "cannot map %" PRId64 " bytes", size);
}

tdict_status tdi_map_file(int fd, const struct stat *file, tdict_access access,
                          tdict_backing backing, tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = tdi_mapping_destroy, .flush = tdi_mapping_flush};
    bool private = access == TDICT_COPY_ON_WRITE, read_only = access == TDICT_READ_ONLY;
    TDI_AUTO_FREE tdi_mapping *self = calloc(1, sizeof *self);
    if (!self)
        return tdi_no_memory();
    char *base = tdi_map_aligned(file->st_size, PROT_READ | (read_only ? 0 : PROT_WRITE),
                                 private ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return mmap_failure(errno, file->st_size);
    self->storage = (tdi_storage){
        .base = base,
        .alias = file_address(file) - (uintptr_t)base,
        .read_only = read_only,
        .shares_writes = !private,
        .backing = private && backing == TDICT_SHM ? TDICT_HEAP : backing,
        .fd = -1,
        .size = file->st_size,
        .ops = &ops,
        .refs = 1,
    };
    self->temp.fd = -1;
    self->linked = file->st_nlink > 0;
    if (!add_to_list(self))
        return munmap(base, (size_t)file->st_size), tdi_no_memory();
    *out = &TDI_TAKE(self)->storage;
    return TDICT_OK;
}

static void unmap_window(tdi_storage *window)
{
    munmap(window->base, (size_t)window->size);
    free(window);
}

tdict_status tdi_map_window(const tdi_storage *segment, int64_t offset, int64_t size,
                            tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = unmap_window};
    TDI_AUTO_FREE tdi_storage *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    char *base = tdi_map_aligned(size, PROT_READ | (segment->read_only ? 0 : PROT_WRITE),
                                 MAP_SHARED, segment->fd, offset);
    if (base == MAP_FAILED)
        return mmap_failure(errno, size);
    *self = (tdi_storage){.base = base,
                          .read_only = segment->read_only,
                          .shares_writes = true,
                          .backing = TDICT_SHM,
                          .fd = -1,
                          .size = size,
                          .ops = &ops,
                          .refs = 1};
    *out = TDI_TAKE(self);
    return TDICT_OK;
}

tdict_status tdi_map_temp_file(tdi_temp_file *temp, const char *path, tdict_backing backing,
                               const tdi_storage_ops *ops, tdi_storage **out)
{
    TDI_AUTO_FREE char *own_path = path ? strdup(path) : NULL;
    if (path && !own_path)
        return tdi_no_memory();
    struct stat file;
    TDI_TRY(tdi_stat_regular(temp->fd, &file));
    TDI_TRY(tdi_map_file(temp->fd, &file, TDICT_READ_WRITE, backing, out));
    tdi_mapping *self = (tdi_mapping *)*out;
    self->storage.ops = ops;
    self->storage.fd = temp->fd;
    self->path = TDI_TAKE(own_path);
    self->linked = false;
    self->is_new = true;
    self->temp = *temp;
    *temp = TDI_NO_TEMP_FILE;
    if (!path || backing == TDICT_SHM)
        tdi_mapping_register(*out);
    return TDICT_OK;
}

void tdi_mapping_destroy(tdi_storage *storage)
{
    tdi_mapping *self = (tdi_mapping *)storage;
    remove_from_list(self);
    munmap(storage->base, (size_t)storage->size);
    for (tdi_later_path *link = self->origin.links, *earlier; link; link = earlier) {
        earlier = link->earlier;
        free(link);
    }
    if (self->origin.named_page)
        munmap(self->origin.named_page, 1);
    self->temp.fd = storage->fd;
    tdi_temp_file_close(&self->temp);
    free(self->path);
    free(self);
}

static bool is_removed(int fd)
{
    struct stat file;
    return fd >= 0 && fstat(fd, &file) == 0 && !file.st_nlink;
}

tdict_status tdi_mapping_flush(tdi_storage *storage)
{
    const tdi_mapping *self = (tdi_mapping *)storage;
    char path[PATH_MAX];
    if (storage->backing != TDICT_FILE || storage->read_only)
        return TDICT_OK;
    if (TDI_RETRY(msync(storage->base, (size_t)storage->size, MS_SYNC)))
        return tdi_fail_os(errno, "cannot flush %" PRId64 " bytes", storage->size);
    if (tdi_storage_path(storage, path))
        return self->is_new ? tdi_sync_parent(path) : TDICT_OK;
    if (!tdi_has_path(storage) && !(self->linked && is_removed(storage->fd)))
        return TDICT_OK;
    return tdi_fail(TDICT_E_STATE,
                    "%s has been removed or replaced, so writes no longer reach its path; save "
                    "the dict to keep them",
                    self->path ? self->path : "what was mapped");
}
