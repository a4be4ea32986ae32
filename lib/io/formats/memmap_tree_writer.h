/* Making the files of a memmap directory, on disk or in a zip archive. */
#ifndef TDI_IO_FORMATS_MEMMAP_TREE_WRITER_H
#define TDI_IO_FORMATS_MEMMAP_TREE_WRITER_H

#include "io/codec/zip.h"

typedef struct tdi_tree_writer {
    tdi_progress *progress;
    tdi_zip_writer *zip;             /* NULL on disk */
    tdi_buffer path;                 /* of the current directory from the root, with its slash */
    const struct tdi_temp_dir *temp; /* if the old directory's files may be kept */
    tdi_buffer movable;              /* see tdi_find_movable() */
    tdi_file_sink file;
    bool syncs_singly;
} tdi_tree_writer;

/* A directory that is being written. In an archive it is only a part of the writer's path. */
typedef struct tdi_tree_dir {
    tdi_tree_writer *writer;
    int fd;
    size_t outer_path_size;
} tdi_tree_dir;

#define TDI_TREE_DIR(name) TDI_CLEANUP(tdi_tree_dir_close) tdi_tree_dir name = {.fd = -1}

tdict_status tdi_tree_dir_new(const tdi_tree_dir *parent, const char *name, tdi_tree_dir *out);
void tdi_tree_dir_close(tdi_tree_dir *self);

/* `fill` puts exactly `size` bytes; or on disk none, for zeros that are reserved but not written.
 */
typedef tdict_status tdi_fill_fn(tdi_sink *sink, const void *context);
tdict_status tdi_tree_dir_add_file(const tdi_tree_dir *self, const char *name, int64_t size,
                                   tdi_fill_fn *fill, const void *context);

/* If the leaf is the whole of a file in the directory that is being replaced, keep that file, so
 * that every mapping of it stays valid. `*kept` says whether that was done. */
tdict_status tdi_tree_dir_keep_file(const tdi_tree_dir *self, const char *name,
                                    const tdi_item *leaf, bool *kept);

/* Call this once the directory has all its files. */
tdict_status tdi_tree_dir_finish(const tdi_tree_dir *self);

/* Write a tree in the place of the directory at `path`, or as the archive in `file`. */
typedef tdict_status tdi_write_dir_fn(const tdi_tree_dir *root, const void *context);
tdict_status tdi_write_tree_to_disk(const char *path, size_t entries, tdi_progress *progress,
                                    tdi_write_dir_fn *write_root, const void *context);
tdict_status tdi_write_tree_to_zip(tdi_file_sink *file, tdi_write_dir_fn *write_root,
                                   const void *context);

#endif
