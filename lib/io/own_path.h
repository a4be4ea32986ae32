/* Saving a dict to the path that it is mapped from. A new file there would cut off every mapping of
 * the old one, in every process, so what is there already stays. */
#ifndef TDI_IO_OWN_PATH_H
#define TDI_IO_OWN_PATH_H

#include "io/entry_list.h"

#include <tdict/file.h>

/* The mapped file that a leaf is all of; or NULL. */
const tdi_storage *tdi_file_of_leaf(const tdi_item *item);

/* Whether a mapping has its file's values. A copy-on-write one does until it is written to. */
bool tdi_has_values_of_file(const tdi_storage *mapped);

/* Fill `out` with the files that may be linked to another name. They belong to the dict saved in
 * `directory`, so the save would remove them, and exactly one leaf under `root` maps each. Any
 * other link would tie two keys, or tie a checkpoint to a dict that is still in use. */
tdict_status tdi_find_movable(const tdi_item *root, int directory, tdi_buffer *out);
bool tdi_is_movable(const tdi_buffer *movable, const tdi_storage *file);

/* Whether opening `path` would give these very leaves and nothing else, as `opts` asks.
 * Their metadata has been through tdi_metadata_choose(). */
bool tdi_entries_are_saved_at(const tdi_entry_list *all, const char *path,
                              const tdict_save_opts *opts);

/* Wait for the disk, for the file of every leaf or of one. */
tdict_status tdi_sync_leaves(const tdi_entry_list *all);
tdict_status tdi_sync_mapped(const tdi_storage *file);

/* TDICT_E_STATE if some leaf is mapped from the single file at `path`, and this process has that
 * open to write. A dict that `will_reopen` it does not count. */
tdict_status tdi_check_no_writers(const tdi_entry_list *all, const char *path, bool will_reopen);

#endif
