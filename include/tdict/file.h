/** @file
 * Opening and saving dicts on disk. docs/dicts/files.md says what each format can hold.
 */
#ifndef TDICT_FILE_H
#define TDICT_FILE_H

#include <tdict/backing.h>

TDICT_BEGIN_DECLS

/** Each with its name, and the ending of a path that selects it. */
typedef enum tdict_format {
    TDICT_FORMAT_DEFAULT = 0,      /**< By the path's ending, or else native. */
    TDICT_FORMAT_NATIVE = 1,       /**< "native", `.tdict`. See docs/reference/native-format.md. */
    TDICT_FORMAT_MEMMAP_DIR = 2,   /**< "memmap", `/`: what tensordict's memmap_() writes. */
    TDICT_FORMAT_CONSOLIDATED = 3, /**< "consolidated", `.consolidated`: its consolidate(). */
    TDICT_FORMAT_TDZ = 4,          /**< "tdz", `.tdz`: its directory as a zip archive. */
    TDICT_FORMAT_SAFETENSORS = 5,  /**< "safetensors", `.safetensors`. */
    TDICT_FORMAT_NPY = 6,          /**< "npy", `.npy`: one leaf. */
    TDICT_FORMAT_NPZ = 7,          /**< "npz", `.npz`. */
    TDICT_FORMAT_LZ4 = 8           /**< "lz4", `.lz4`: a compressed snapshot. */
} tdict_format;

/** NULL for TDICT_FORMAT_DEFAULT, or if @p format is not a format. */
TDICT_API const char *tdict_format_name(tdict_format format);

/** The reverse of tdict_format_name(). */
TDICT_API tdict_status tdict_format_from_name(const char *name, tdict_format *out);

/** The format that the ending of @p path selects; TDICT_FORMAT_DEFAULT if none does. */
TDICT_API tdict_format tdict_format_for_path(const char *path);

/** The key of the one leaf in a .npy file that this library did not write. */
#define TDICT_NPY_KEY "array"

typedef struct tdict_open_opts {
    uint32_t struct_size;
    /** TDICT_READ_ONLY by default. TDICT_READ_WRITE is TDICT_E_UNSUPPORTED where writes could not
     *  reach the file: in archives and snapshots, and for leaves that are big-endian or are to be
     *  aligned. */
    tdict_access access;
    /** TDICT_SPARSE: do not reserve the holes of a file opened to write.
     *  TDICT_SKIP_PICKLES, TDICT_VERIFY, TDICT_STRUCTURE_ONLY, TDICT_ALIGN. */
    uint32_t flags;
    /** If there are any, take only these keys. Compressed data of the others is not expanded. */
    const tdict_key *keys;
    size_t key_count;
    /** Likewise, take only this many rows (0 for all that follow) from `first_row` on. As in a
     *  slice, rows past the end are left out. */
    int64_t first_row, rows;
    /** Bytes of RAM for data that cannot be mapped. The rest goes to a file without a name, in
     *  $TMPDIR or else /var/tmp. 0 is half of the memory that is free. */
    int64_t max_memory;
    /** Told of each pickle that is skipped; may be NULL. */
    void (*skipped)(const char *entry, void *context);
    void *context;

    /* Where to put further results. Each may be NULL. */
    tdict_format *format;
    /** The file's metadata, as a JSON object to be freed with tdict_string_free().
     *  NULL if there is none. */
    char **metadata;
} tdict_open_opts;

/** Map the dict saved at @p path, in whichever format its contents show. Data that can be mapped is
 *  not read, so it may be larger than RAM. The result is locked, and its backing is TDICT_FILE. A
 *  short, missing or inconsistent file is refused by name. A pickle is never loaded: it is
 *  TDICT_E_UNSUPPORTED, unless the flags say to skip it.
 *
 *  The dict holds no descriptor, and keeps its values if the path is removed or saved over. A save
 *  to a directory that a kill left unfinished is finished first, which takes write access.
 *
 *  As with any mapping, reading a file that another program has since truncated is SIGBUS. This
 *  library replaces files and never truncates them. */
TDICT_API tdict_status tdict_open(const char *path, const tdict_open_opts *opts, tdict **out);

typedef struct tdict_save_opts {
    uint32_t struct_size;
    tdict_format format;
    /** TDICT_NO_REPLACE. TDICT_DEFLATE for .npz and .tdz. TDICT_AS_RAGGED for directories and .tdz.
     *  TDICT_STRUCTURE_ONLY for directories. TDICT_WILL_REOPEN. */
    uint32_t flags;
    /** A JSON object of strings. NULL for that of the file which the dict came from, if any. */
    const char *metadata;
    /** Told of the bytes of leaves written, every few MiB and at the end; may be NULL. */
    void (*progress)(int64_t done, int64_t total, void *context);
    void *context;
} tdict_save_opts;

/** Write a copy of @p td to @p path, in memory that does not grow with its leaves, and wait until
 *  it is on disk. What the format cannot hold is TDICT_E_UNSUPPORTED, and is never dropped.
 *
 *  Whenever the call stops, the path holds all of the old contents or all of the new. What is
 *  mapped from the old contents stays, as do the other files in a directory. Symbolic links are
 *  followed. A failure in the last steps, whose message says so, leaves the new contents.
 *
 *  Leaves that are mapped from @p path keep their files, so writes to them still reach it. If that
 *  is one file, which would have to change while this process has it open to write, the call is
 *  TDICT_E_STATE. */
TDICT_API tdict_status tdict_save(const tdict *td, const char *path, const tdict_save_opts *opts);

/** Whether opening @p path would give the very leaves of @p td, in the format and with the metadata
 *  that @p opts asks for. If so, tdict_save() has only to wait for the disk. */
TDICT_API tdict_status tdict_is_saved_at(const tdict *td, const char *path,
                                         const tdict_save_opts *opts, bool *out);

/** Whether writes to some leaf reach the file that is at @p path now, or one in that directory. */
TDICT_API bool tdict_writes_to(const tdict *td, const char *path);

/** @name What a file says beyond its entries
 *  A dict keeps these from the file that it came from, and tdict_save() writes them again. Views
 *  have them too. A lazy stack has those that all its members have. A result is NULL for none, and
 *  otherwise valid until the structure changes. Setting one is a change of structure.
 *  @{ */

/** A JSON object of strings. */
TDICT_API const char *tdict_metadata(const tdict *td);

/** @param json  Such an object; NULL or an empty one for none. */
TDICT_API tdict_status tdict_set_metadata(tdict *td, const char *json);

/** The name of the tensorclass that tensordict is to load the dict as. A dict loses it on gaining a
 *  key, since tensordict would refuse such a file. */
TDICT_API const char *tdict_class_name(const tdict *td);

/** @param name  NULL or "" for none. */
TDICT_API tdict_status tdict_set_class_name(tdict *td, const char *name);

/** @} */

TDICT_END_DECLS

#endif
