/* Moving a temporary directory's files into a directory one by one, while its meta.json says that
 * the save is unfinished. Whoever finds it so after a kill moves the rest. docs/dicts/files.md has
 * the steps. */
#ifndef TDI_IO_DIRECTORY_MOVE_IN_H
#define TDI_IO_DIRECTORY_MOVE_IN_H

#include "base/buffer.h"
#include "io/directory/staging.h"

#include <tdict/binding.h>

/* These two take a directory's own staging directory, locked. After a failure they unlock it, if it
 * is still needed. */
tdict_status tdi_move_files_in(tdi_staging *self, const tdi_buffer *old_paths);
tdict_status tdi_finish_if_unfinished(tdi_staging *self);

/* Finish the save that has left a staging directory in `directory`, or discard it. */
tdict_status tdi_recover_directory(int directory);

/* Finish a save that is unfinished in the directory at `path`, or in a saved dict that it is a part
 * of; or wait for its saver to. `found` may be NULL. */
tdict_status tdi_finish_saves_above(const char *path, bool *found);

#endif
