/* Putting a new saved dict in the place of the one in a directory, whole or not at all.
 *
 * Where the directory holds nothing else, one exchange of names does that. Elsewhere the files are
 * moved in one by one; see move_in.h. */
#ifndef TDI_REPLACE_H
#define TDI_REPLACE_H

#include "io/directory/staging.h"
#include "storage/temp_file.h"

typedef struct tdi_dir_draft {
    int fd;     /* an empty directory, to be filled */
    int old_fd; /* the directory at the path, or -1 */
    tdi_workspace work;
    char path[PATH_MAX], temp_path[TDI_TEMP_PATH_BYTES + 8];
} tdi_dir_draft;

#define TDI_DIR_DRAFT(name)                                                                        \
    TDI_CLEANUP(tdi_dir_draft_close)                                                               \
    tdi_dir_draft name = {.fd = -1, .old_fd = -1, .work = TDI_NO_WORKSPACE}

tdict_status tdi_dir_draft_open(const char *path, bool may_replace, tdi_dir_draft *draft);

/* Only room beside `path`, for a writer of single files that is not the library's. */
tdict_status tdi_dir_draft_open_beside(const char *path, tdi_dir_draft *draft);

/* The draft must be on disk. An empty directory in it stands for the file of that name that is at
 * the path already, and is to stay as it is. */
tdict_status tdi_dir_draft_publish(tdi_dir_draft *draft);

void tdi_dir_draft_close(tdi_dir_draft *draft);

#endif
