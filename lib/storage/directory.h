/* Paths and directories. FUSE and network file systems let a signal interrupt any call. */
#ifndef TDI_STORAGE_DIRECTORY_H
#define TDI_STORAGE_DIRECTORY_H

#include "base/error.h"

#include <limits.h>

/* Put the directory part of `path` in `parent`, and return the rest. */
const char *tdi_split_path(const char *path, char parent[PATH_MAX]);

/* realpath(), but the last part, or what that is a link to, need not exist. */
tdict_status tdi_resolve(const char *given, char path[PATH_MAX]);

/* Whether `path` is `directory` or lies under it. Both are resolved. */
bool tdi_is_within(const char *path, const char *directory);

/* Whether `name` leads to the file that `fd` has open. */
bool tdi_still_named(int fd, int directory, const char *name);

/* The directory that `path` lies in, only to open names from: it need not be readable. */
tdict_status tdi_open_parent(const char *path, int *out);

/* -1 with errno set, for a symbolic link too. */
int tdi_open_directory(int parent, const char *name);

/* -1 with errno set. A FIFO in the file's place does not hang it. */
int tdi_open_file(int directory, const char *name, bool writes);

/* Call `visit` on each name but "." and "..". Symbolic links are not directories. */
typedef tdict_status tdi_dirent_fn(void *context, int directory, const char *name,
                                   bool is_directory);
tdict_status tdi_each_name(int directory, tdi_dirent_fn *visit, void *context);

tdict_status tdi_remove_tree(int parent, const char *name, bool is_directory);

/* These return 0 or an errno. Many file systems cannot exchange. */
int tdi_rename(int from, const char *old_name, int to, const char *new_name);
int tdi_rename_unless_taken(int from, const char *old_name, int to, const char *new_name);
int tdi_exchange(int from, const char *name, int to, const char *other);

/* Whether a rename between the two would fail for crossing mounts. */
bool tdi_mounts_differ(int directory, int other);

/* Wait for the disk: for a file, the names in a directory, or the name `path`. Waiting for a whole
 * file system is quicker than for each of many files. */
tdict_status tdi_sync_file(int fd);
tdict_status tdi_sync_directory(int fd);
tdict_status tdi_sync_parent(const char *path);
tdict_status tdi_sync_file_system(int fd);

/* For a file that has been written: network file systems report a full disk only now. */
tdict_status tdi_close_written(int fd);

#endif
