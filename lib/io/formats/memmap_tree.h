/* Reading the files of a memmap directory, whether that is on disk or in a zip archive. */
#ifndef TDI_IO_FORMATS_MEMMAP_TREE_H
#define TDI_IO_FORMATS_MEMMAP_TREE_H

#include "io/codec/zip.h"

typedef struct tdi_tree {
    tdi_reader *reader;
    const tdi_zip *zip; /* NULL on disk */
    tdi_buffer path;    /* of what is being read; after a failure, of what failed */
    size_t root_size;   /* how much of it names the directory or the archive */
    /* In tdi_tree_read_from_disk(): where that is, and each text that has been read, to tell if a
     * save came between. */
    const char *resolved;
    tdi_buffer texts;
} tdi_tree;

/* Call `read` on the directory on disk, and again if a save to it is unfinished or gets in the way.
 * The descriptor is borrowed. */
typedef tdict_status tdi_read_tree_fn(tdi_tree *self, int directory, tdict **out);
tdict_status tdi_tree_read_from_disk(tdi_tree *self, tdi_read_tree_fn *read, tdict **out);

/* Add a name to the path, and return what tdi_tree_leave() takes to go back. */
size_t tdi_tree_enter(tdi_tree *self, const char *name);
void tdi_tree_leave(tdi_tree *self, size_t before);

/* These look at `name` in the directory that the path ends with. On disk, `directory` is its
 * descriptor. Those that can fail enter `name`, and leave that to the caller to undo. */

bool tdi_tree_has(tdi_tree *self, int directory, const char *name);
tdict_status tdi_tree_open_directory(tdi_tree *self, int directory, const char *name, int *fd);
tdict_status tdi_tree_read_text(tdi_tree *self, int directory, const char *name, tdi_buffer *out);

/* Point `leaf` at the start of a file, which may be longer: tensordict does not shorten
 * one that it saves over. Its storage is also returned in `held`. */
tdict_status tdi_tree_open_leaf(tdi_tree *self, int directory, const char *name, tdi_leaf *leaf,
                                tdi_storage **held);

/* Storage of no bytes. */
tdict_status tdi_tree_empty_storage(const tdi_tree *self, tdi_storage **out);

/* One more than the highest number that is a name in the directory, and at least 1. */
tdict_status tdi_tree_count_members(tdi_tree *self, int directory, size_t *count);

#endif
