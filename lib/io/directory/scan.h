/* Telling the files of a saved dict from whatever else its directory holds. */
#ifndef TDI_IO_DIRECTORY_SCAN_H
#define TDI_IO_DIRECTORY_SCAN_H

#include "base/buffer.h"

/* No key escapes to these. */
#define TDI_STAGING_DIR ".%tdict-save"
#define TDI_REPLACED_DIR ".%tdict-old"

typedef struct tdi_dir_scan {
    /* The old dict's files and directories, as relative paths that each end with a NUL. A directory
     * comes after its contents, and ends with a slash. */
    tdi_buffer old_paths;
    /* Kept out of those: the directory and meta.json of each level that the new dict has too. */
    tdi_buffer old_levels;
    /* Files that the old dict does not list, but whose names the new one needs. */
    tdi_buffer conflicts;
    bool has_others; /* something is to stay */
    /* Called for a subdirectory that has a staging directory, before it is scanned. May be NULL. */
    tdict_status (*recover)(int directory);
} tdi_dir_scan;

void tdi_dir_scan_free(tdi_dir_scan *self);

#define TDI_EACH_PATH(path, paths)                                                                 \
    for (const char *(path) = (paths)->data;                                                       \
         (paths)->size && (path) < (paths)->data + (paths)->size; (path) += strlen(path) + 1)

/* The status of reading a meta.json, where one that is missing or is not ours is no failure. */
tdict_status tdi_unless_foreign(tdict_status status);

/* `temp` is the temporary directory that is to replace `old`, or -1. TDICT_E_EXISTS if that would
 * harm a file that is no part of the old dict. Empty directories in `temp` that stand for kept
 * files are removed. */
tdict_status tdi_scan_directory(int old, int temp, tdi_dir_scan *self);

/* Rename each of `conflicts` to NAME.~N~, as `cp --backup` would. */
tdict_status tdi_back_up_conflicts(int directory, const tdi_dir_scan *self);

/* A path that has gone already is no error, and a directory that is not empty stays. */
tdict_status tdi_remove_paths(int directory, const tdi_buffer *paths);

#endif
