/* Listing directories, and replacing one in a single step. */
#ifndef TDI_DIRECTORY_H
#define TDI_DIRECTORY_H

#include "base/error.h"

/* The directory that `path` lies in, only to open names from: it need not be readable. */
tdict_status tdi_open_parent(const char *path, int *out);

/* Call `visit` on each name but "." and "..". Symbolic links are not directories. */
typedef tdict_status tdi_dirent_fn(void *context, int directory, const char *name,
                                   bool is_directory);
tdict_status tdi_each_name(int directory, tdi_dirent_fn *visit, void *context);

/* A directory that takes the place of `path` in one step once it is whole. */
typedef struct tdi_dir_draft {
    int fd;
    int old_fd; /* what is at the path now, or -1 */
    char *path, *temp_path;
} tdi_dir_draft;

#define TDI_DIR_DRAFT(name)                                                                        \
    TDI_CLEANUP(tdi_dir_draft_close) tdi_dir_draft name = {.fd = -1, .old_fd = -1}

tdict_status tdi_dir_draft_open(const char *path, tdi_dir_draft *draft);

/* Wait for the whole file system, which is quicker than for each of many files. */
tdict_status tdi_dir_draft_sync(const tdi_dir_draft *draft);

tdict_status tdi_dir_draft_publish(tdi_dir_draft *draft);

/* Removes whichever is not at the path: the draft, or what it replaced. */
void tdi_dir_draft_close(tdi_dir_draft *draft);

#endif
