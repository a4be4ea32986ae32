/* A file that gets its name only when it is whole, so that a kill leaves nothing half-made. */
#ifndef TDI_DRAFT_H
#define TDI_DRAFT_H

#include "base/error.h"

#include <limits.h>
#include <sys/types.h>
#include <tdict/backing.h>

typedef struct tdi_draft {
    int fd;
    char *temp_path; /* only where the file system cannot make a file without a name */
} tdi_draft;

#define TDI_NO_DRAFT ((tdi_draft){.fd = -1})
#define TDI_DRAFT(name) TDI_CLEANUP(tdi_draft_close) tdi_draft name = TDI_NO_DRAFT

tdict_status tdi_draft_open(const char *directory, mode_t mode, bool to_be_named, tdi_draft *draft);

/* Name the draft. TDICT_E_EXISTS if the path is taken and `replace` is not set. */
tdict_status tdi_draft_link(tdi_draft *draft, const char *path, bool replace);

void tdi_draft_close(tdi_draft *draft);

/* A draft of the file that `place` names, and putting it there. `durable` waits for the disk. */
enum { TDI_ABSOLUTE_PATH_BYTES = 2 * PATH_MAX };
tdict_status tdi_file_draft_open(const tdict_place *place, char absolute[TDI_ABSOLUTE_PATH_BYTES],
                                 tdi_draft *draft);
tdict_status tdi_file_draft_publish(tdi_draft *draft, const char *path, bool replace, bool durable);

/* Put the directory part of `path` in `parent`, and return the rest. */
const char *tdi_split_path(const char *path, char parent[PATH_MAX]);

enum { TDI_TEMP_PATH_BYTES = PATH_MAX + 256 };

/* The temporary name beside `path`. It is always the same, so that the next save can clear what a
 * killed one left. */
void tdi_save_path(const char *path, char temp[TDI_TEMP_PATH_BYTES]);

/* Whether `path` leads to the file that `fd` has open. */
bool tdi_still_named(int fd, const char *path);

/* Make the name `path` durable. */
tdict_status tdi_sync_parent(const char *path);

#endif
