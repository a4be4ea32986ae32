/* Making the files of a memmap directory, on disk or in a zip archive. */
#ifndef TDI_IO_FORMATS_TREE_WRITER_H
#define TDI_IO_FORMATS_TREE_WRITER_H

#include "io/codec/zip.h"

typedef struct tdi_tree_writer {
    tdi_progress *progress;
    tdi_zip_writer *zip;             /* NULL on disk */
    tdi_buffer path;                 /* of the present branch from the root, with its last slash */
    const struct tdi_temp_dir *temp; /* if the old directory's files may be kept */
    tdi_buffer movable;              /* see tdi_find_movable() */
    tdi_file_sink file;
    bool syncs_singly;
} tdi_tree_writer;

/* On disk, a directory's descriptor; in an archive, how to get back out of it. */
typedef struct tdi_branch {
    tdi_tree_writer *writer;
    int fd;
    size_t outer_path_size;
} tdi_branch;

#define TDI_BRANCH(name) TDI_CLEANUP(tdi_branch_close) tdi_branch name = {.fd = -1}

tdict_status tdi_branch_new(const tdi_branch *parent, const char *name, tdi_branch *out);
void tdi_branch_close(tdi_branch *self);

/* `fill` puts exactly `size` bytes; or on disk none, for zeros that are reserved but not written.
 */
typedef tdict_status tdi_fill_fn(tdi_sink *sink, const void *context);
tdict_status tdi_branch_add_file(const tdi_branch *self, const char *name, int64_t size,
                                 tdi_fill_fn *fill, const void *context);

/* If the leaf is all of a file in the directory that is being replaced, that file serves, so that
 * every mapping of it lasts. Otherwise not `*kept`. */
tdict_status tdi_branch_keep_file(const tdi_branch *self, const char *name, const tdi_item *leaf,
                                  bool *kept);

/* Once it has all its files. */
tdict_status tdi_branch_finish(const tdi_branch *self);

/* Write a tree in the place of the directory at `path`, or as the archive in `file`. */
typedef tdict_status tdi_grow_fn(const tdi_branch *root, const void *context);
tdict_status tdi_write_tree_to_disk(const char *path, size_t entries, tdi_progress *progress,
                                    tdi_grow_fn *grow, const void *context);
tdict_status tdi_write_tree_to_zip(tdi_file_sink *file, tdi_grow_fn *grow, const void *context);

#endif
