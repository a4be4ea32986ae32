/** @file
 * Opening and saving dicts on disk.
 */
#ifndef TDICT_FILE_H
#define TDICT_FILE_H

#include <tdict/backing.h>

TDICT_BEGIN_DECLS

typedef enum tdict_format {
    TDICT_FORMAT_DEFAULT = 0,   /**< Native. */
    TDICT_FORMAT_NATIVE = 1,    /**< One file, by convention `*.tdict`. See docs/format.md. */
    TDICT_FORMAT_MEMMAP_DIR = 2 /**< The directory that pytorch/tensordict's memmap_() writes. */
} tdict_format;

typedef struct tdict_open_opts {
    uint32_t struct_size;
    tdict_access access; /**< TDICT_READ_ONLY by default. */
    uint32_t flags;      /**< TDICT_SPARSE: do not reserve the holes of a file opened to write. */
} tdict_open_opts;

/** Map the dict saved at @p path, in whichever format it is. The data is not read, so it may be
 *  larger than RAM. The result is locked. A short, missing or inconsistent file is refused by name.
 *
 *  Of a memmap directory, the first 64 leaves are mapped now and the others on first use. If one of
 *  those has been removed or replaced by then, the call that needs it fails and names it.
 *
 *  As with any mapping, reading a file that another program has since truncated is SIGBUS. This
 *  library replaces files and never truncates them. */
TDICT_API tdict_status tdict_open(const char *path, const tdict_open_opts *opts, tdict **out);

typedef struct tdict_save_opts {
    uint32_t struct_size;
    tdict_format format;
    uint32_t flags; /**< 0 or TDICT_NO_REPLACE. */
} tdict_save_opts;

/** Write a copy of @p td to @p path and wait until it is on disk. Whenever the call stops, the path
 *  holds all of the old contents or all of the new. What is mapped from the old contents stays. A
 *  directory is replaced only if it holds a saved dict and nothing else. If only the last
 *  step fails, syncing the directory around the path, the new contents are in place. */
TDICT_API tdict_status tdict_save(const tdict *td, const char *path, const tdict_save_opts *opts);

TDICT_END_DECLS

#endif
