/* Putting a new saved dict in the place of the one in a directory, whole or not at all.
 *
 * Where the directory holds nothing else, one exchange of names does that. Elsewhere the files are
 * moved in one by one; see move_in.h. */
#ifndef TDI_IO_DIRECTORY_REPLACE_H
#define TDI_IO_DIRECTORY_REPLACE_H

#include "io/directory/staging.h"
#include "storage/temp_file.h"

typedef struct tdi_temp_dir {
    int fd;     /* an empty directory, to be filled */
    int old_fd; /* the directory at the path, or -1 */
    tdi_staging staging;
    char path[PATH_MAX], temp_path[TDI_TEMP_PATH_BYTES + 8];
} tdi_temp_dir;

#define TDI_TEMP_DIR(name)                                                                         \
    TDI_CLEANUP(tdi_temp_dir_close)                                                                \
    tdi_temp_dir name = {.fd = -1, .old_fd = -1, .staging = TDI_NO_STAGING}

tdict_status tdi_temp_dir_open(const char *path, bool may_replace, tdi_temp_dir *temp);

/* The temporary directory must be on disk. An empty directory in it stands for the file of that
 * name that is at the path already, and is to stay as it is. */
tdict_status tdi_temp_dir_publish(tdi_temp_dir *temp);

void tdi_temp_dir_close(tdi_temp_dir *temp);

#endif
