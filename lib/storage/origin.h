/* Where a mapping's bytes can be mapped from again, in this process or another. */
#ifndef TDI_ORIGIN_H
#define TDI_ORIGIN_H

#include "storage/storage.h"

/* Inode numbers are reused at once, so the time of birth goes with them where it is known. */
typedef struct tdi_file_id {
    uint64_t device, inode, born;
    int64_t size;
} tdi_file_id;

/* Of the regular file at `name`, or of `directory` itself for "". */
tdict_status tdi_identify(int directory, const char *name, tdi_file_id *out);
/* Its size is given as 0. */
tdict_status tdi_identify_directory(int directory, tdi_file_id *out);
bool tdi_same_file(const tdi_file_id *a, const tdi_file_id *b);
bool tdi_is_still(int directory, const char *name, const tdi_file_id *was);

typedef struct tdi_origin {
    int fd;           /* the file, or the directory that `name` is in */
    const char *name; /* may be NULL */
    tdi_file_id id;   /* if there is a name */
    int64_t offset;   /* of the storage in the file */
} tdi_origin;

/* False for storage that is private to this process, or whose file has been let go. */
bool tdi_origin_of(const tdi_storage *storage, tdi_origin *out);

/* Where `fd` is now, with no terminator. Its length, which is 0 if that is not known. */
size_t tdi_path_of_fd(int fd, char *path, size_t room);

/* Whether replacing the file or directory at `path` would take the origin's name away. */
bool tdi_origin_is_at(const tdi_origin *origin, const char *path);

/* The file with a name, provided that it is still the same one. */
tdict_status tdi_origin_open(const tdi_origin *origin, int mode, int *fd);

/* An address of read-only storage at which a write does not fault. It lasts as the storage does. */
tdict_status tdi_storage_shield(tdi_storage *storage, char **out);

#endif
