/* Where a mapping's bytes can be mapped from again, in this process or another.
 *
 * A file that has a path is known by that and not by a descriptor, of which a process may have as
 * few as 1,024. */
#ifndef TDI_STORAGE_ORIGIN_H
#define TDI_STORAGE_ORIGIN_H

#include "storage/storage.h"

#include <limits.h>

/* Inode numbers are reused at once, so the time of birth goes with them where it is known. */
typedef struct tdi_file_id {
    uint64_t device, inode, born;
    int64_t size;
} tdi_file_id;

/* Of the regular file at `name`, or of `directory` itself for "". */
tdict_status tdi_identify(int directory, const char *name, tdi_file_id *out);
/* Only for a file that this process has mapped, whose inode number cannot have been reused. The
 * time of birth is ignored, since overlayfs keeps the number of a file that it copies up, but not
 * that. */
bool tdi_same_file(const tdi_file_id *a, const tdi_file_id *b);
bool tdi_is_same_file_at(int directory, const char *name, const tdi_file_id *was);

typedef struct tdi_later_path {
    struct tdi_later_path *earlier;
    char path[];
} tdi_later_path;

typedef struct tdi_origin {
    int fd;           /* -1 if none is kept */
    int64_t offset;   /* of the storage in the file */
    const char *path; /* absolute, as it was when the file was mapped; may be NULL */
    tdi_file_id id;   /* these two, if there is a path */
    struct tdi_later_path *_Atomic links; /* later paths, the latest first */
    char *named_page; /* a mapping made by that path, if the storage's own was not */
} tdi_origin;

/* False for storage that is private to this process, or whose file has been let go. */
bool tdi_origin_of(const tdi_storage *storage, tdi_origin *out);

static inline bool tdi_has_path(const tdi_storage *storage)
{
    return storage->origin && storage->origin->path;
}

/* Where the file is now. False if it has been removed or replaced, or never had a path. */
bool tdi_storage_path(const tdi_storage *storage, char path[PATH_MAX]);
bool tdi_path_of_fd(int fd, char path[PATH_MAX]);

/* Whether writes are meant to reach a path, and no longer do. */
bool tdi_has_lost_path(const tdi_storage *storage);

/* Whether replacing the file or directory at `path` would take the file's name away. */
bool tdi_storage_is_at(const tdi_storage *storage, const char *path);

/* A new descriptor of the file. TDICT_E_STATE if nothing leads to it any more. */
tdict_status tdi_storage_open(const tdi_storage *storage, int *fd);

/* A copy-on-write alias: an address of read-only storage at which a write does not fault. It lasts
 * as long as the storage. */
tdict_status tdi_storage_cow_alias(tdi_storage *storage, char **out);

#endif
