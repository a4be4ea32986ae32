/* Storage in a directory that has a file for each leaf.
 *
 * Mapping a file costs several times more than checking it, and a process has only some 65,000
 * mappings. So all but the first few files are mapped on first use, and until then they cost one
 * descriptor between them. */
#ifndef TDI_FOLDER_H
#define TDI_FOLDER_H

#include "storage/origin.h"

typedef struct tdi_folder tdi_folder;

/* `directory` is duplicated, and `path` is copied for messages. */
tdict_status tdi_folder_new(int directory, const char *path, tdict_access access, bool sparse,
                            tdi_folder **out);

/* A new reference to a folder of `directory` through which `file` is mapped; or NULL. */
tdi_folder *tdi_folder_find(const tdi_file_id *directory, tdict_access access,
                            const tdi_file_id *file);

void tdi_folder_release(tdi_folder *folder);

/* The file at `name`, relative to the folder, which `file` describes. It must not be empty. */
tdict_status tdi_folder_file(tdi_folder *folder, const char *name, const tdi_file_id *file,
                             tdi_storage **out);

/* Storage of no bytes that counts as part of the folder. */
tdict_status tdi_folder_nothing(const tdi_folder *folder, tdi_storage **out);

#endif
