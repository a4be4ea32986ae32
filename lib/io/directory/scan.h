/* Telling the files of a saved dict from whatever else its directory holds. */
#ifndef TDI_IO_DIRECTORY_SCAN_H
#define TDI_IO_DIRECTORY_SCAN_H

#include "base/buffer.h"

/* No key escapes to these. */
#define TDI_STAGING_DIR ".%tdict-save"
#define TDI_REPLACED_DIR ".%tdict-old"

typedef struct tdi_dir_scan {
    /* What the old dict takes, as paths from its directory, each with a NUL. A directory's comes
     * after its contents, and has a last slash. */
    tdi_buffer old_paths;
    tdi_buffer old_levels; /* but here, the directory and meta.json of each level in the temporary
                              directory */
    tdi_buffer
        conflicts; /* files that it does not list, but whose names the temporary directory needs */
    bool has_others; /* something is to stay */
    /* Called for a directory inside that has a staging directory, before that is looked at. May be
     * NULL. */
    tdict_status (*tidy)(int directory);
} tdi_dir_scan;

void tdi_dir_scan_free(tdi_dir_scan *self);

#define TDI_EACH_PATH(path, paths)                                                                 \
    for (const char *(path) = (paths)->data;                                                       \
         (paths)->size && (path) < (paths)->data + (paths)->size; (path) += strlen(path) + 1)

/* The status of reading a meta.json, where one that is missing or is not ours is no failure. */
tdict_status tdi_unless_foreign(tdict_status status);

/* `temp` is what is to take the old dict's place, or -1. TDICT_E_EXISTS if it could not without
 * harm to something else. Its empty directories that stand for files are removed. */
tdict_status tdi_scan_directory(int old, int temp, tdi_dir_scan *self);

/* Rename each stray to NAME.~N~, as `cp --backup` would. */
tdict_status tdi_back_up_conflicts(int directory, const tdi_dir_scan *self);

/* Those that have gone already are no obstacle, and a directory that is not empty stays. */
tdict_status tdi_remove_paths(int directory, const tdi_buffer *paths);

#endif
