/* What segments and files have in common: reserving space and mapping it. */
#ifndef TDI_STORAGE_MAPPING_H
#define TDI_STORAGE_MAPPING_H

#include "storage/origin.h"
#include "storage/temp_file.h"

#include <sys/stat.h>

typedef struct tdi_mapping {
    tdi_storage storage;
    struct tdi_mapping *next, **link; /* in the list of all this process's mappings */
    tdi_temp_file temp;               /* until published; its descriptor is storage.fd */
    char *path;                       /* that it has, or is to be published as; may be NULL */
    tdi_origin origin;                /* of a file, once it is at that path */
    bool may_replace;
    atomic_bool keeps_fd;
    bool is_new;     /* it was made here, so its name may not be on disk yet */
    bool linked;     /* some path led to it when it was mapped */
    pid_t publisher; /* the process that must remove a segment's name */
    bool registered; /* see tdi_mapping_register() */
} tdi_mapping;

void tdi_each_mapping(void (*visit)(tdi_mapping *mapping));

/* Growing a file past RLIMIT_FSIZE would raise SIGXFSZ. */
tdict_status tdi_check_file_size(int64_t size);

/* Check that the file system, and for shared memory the machine, has this many bytes to spare. */
tdict_status tdi_check_room(int fd, int64_t wanted);

/* Give a new, empty file its length, and blocks for all but its last `hole` bytes. */
tdict_status tdi_reserve_new(int fd, int64_t size, int64_t hole);

/* Give a file `size` more bytes, from `offset` on, and their blocks. */
tdict_status tdi_reserve_end(int fd, int64_t offset, int64_t size);

/* For a new file that is to be written from start to end. Reserving shows a full disk early, but
 * not every file system can. */
tdict_status tdi_reserve_to_stream(int fd, int64_t size);

/* Give blocks to the holes of an existing file, or of a part of it. Its contents do not change. */
tdict_status tdi_reserve_within(int fd, int64_t offset, int64_t size);
/* The same for a hole that nobody else can be writing to, which may get huge pages. */
tdict_status tdi_reserve_unused(int fd, int64_t offset, int64_t size);
/* The same for a mapped file, but for its last `hole` bytes. */
tdict_status tdi_reserve_holes(const tdi_storage *storage, int64_t hole);

/* Free the whole pages between two addresses of a shared mapping, if its file system can. */
void tdi_punch_hole(char *from, char *to);

/* fstat, refusing all but regular files. */
tdict_status tdi_stat_regular(int fd, struct stat *file);

tdict_status tdi_read_exactly(int fd, void *data, int64_t size);

/* Map `st_size` bytes of a file, which is not 0. The descriptor is not kept. */
tdict_status tdi_map_file(int fd, const struct stat *file, tdict_access access,
                          tdict_backing backing, tdi_storage **out);

/* Let tdi_find_mapping() give out a mapping that is now complete. */
void tdi_mapping_register(tdi_storage *storage);

/* A new reference to a registered mapping of that file; or NULL. `suits` must check that it is the
 * very file, and must not map or unmap anything. */
typedef bool tdi_suits_fn(const tdi_storage *mapping, const void *context);
tdi_storage *tdi_find_mapping(const tdi_file_id *id, tdi_suits_fn *suits, const void *context);

/* Map the first `size` bytes, which it has, of the file at the absolute `path`. `fd` is not
 * kept. */
tdict_status tdi_file_map(int fd, const char *path, const tdi_file_id *id, int64_t size,
                          tdict_access access, tdi_storage **out);

/* Tell every mapping of a file that it is about to have this path too, and to lose its
 * own. */
tdict_status tdi_file_add_link(const tdi_file_id *id, const char *path);

/* tdi_find_mapping() of the first `size` bytes of the file at `path`, with that access. */
tdi_storage *tdi_find_file(const char *path, const tdi_file_id *id, int64_t size, bool read_only);

/* The share of vm.max_map_count that segments and files take in this process; 0 if it is small. */
double tdi_share_of_mappings(void);

/* Map a part of a segment by itself. tdi_storage_containing() does not know of it. */
tdict_status tdi_map_window(const tdi_storage *segment, int64_t offset, int64_t size,
                            tdi_storage **out);

/* Map a reserved temporary file, to be published as `path` (copied; may be NULL). Takes the
 * temporary file over. */
tdict_status tdi_map_temp_file(tdi_temp_file *temp, const char *path, tdict_backing backing,
                               const tdi_storage_ops *ops, tdi_storage **out);

void tdi_mapping_destroy(tdi_storage *storage);
tdict_status tdi_mapping_flush(tdi_storage *storage);

#endif
