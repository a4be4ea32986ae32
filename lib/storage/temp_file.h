/* A file that gets its name only when it is whole, so that a kill leaves nothing half-made. */
#ifndef TDI_STORAGE_TEMP_FILE_H
#define TDI_STORAGE_TEMP_FILE_H

#include "storage/directory.h"

#include <sys/types.h>
#include <tdict/backing.h>

typedef struct tdi_temp_file {
    int fd;
    char *temp_path; /* NULL if the file has no name */
} tdi_temp_file;

#define TDI_NO_TEMP_FILE ((tdi_temp_file){.fd = -1})
#define TDI_TEMP_FILE(name) TDI_CLEANUP(tdi_temp_file_close) tdi_temp_file name = TDI_NO_TEMP_FILE

/* A temporary file for `path`. It has a temporary name only if the file system cannot do
 * without. */
tdict_status tdi_temp_file_open(const char *path, mode_t mode, tdi_temp_file *temp);

/* A temporary file that will never be named. */
tdict_status tdi_nameless_open(const char *directory, mode_t mode, tdi_temp_file *temp);

/* Name the temporary file. TDICT_E_EXISTS if the path is taken and `replace` is not set. */
tdict_status tdi_temp_file_link(tdi_temp_file *temp, const char *path, bool replace);

void tdi_temp_file_close(tdi_temp_file *temp);

/* Open a temporary file for the path that `place` names, and later put it at that path. `durable`
 * waits for the disk. */
tdict_status tdi_temp_file_for_place(const tdict_place *place, char resolved[PATH_MAX],
                                     tdi_temp_file *temp);
tdict_status tdi_temp_file_publish(tdi_temp_file *temp, const char *path, bool replace,
                                   bool durable);

enum { TDI_TEMP_PATH_BYTES = PATH_MAX + 256 };

/* A new temporary name beside `path`. Whoever uses it holds a lock, which goes if they die. */
void tdi_temp_path(const char *path, char temp[TDI_TEMP_PATH_BYTES]);

/* Call `visit` on the temporary names beside `path` that are for it, or else were made on this
 * machine: not every file system shows the locks of others. */
typedef void tdi_leftover_fn(const char *path, int directory, const char *name, bool is_directory,
                             bool is_for_path);
void tdi_each_leftover(const char *path, tdi_leftover_fn *visit);

#endif
