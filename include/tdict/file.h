/** @file
 * Opening and saving dicts on disk. docs/dicts/files.md says what each format can hold.
 */
#ifndef TDICT_FILE_H
#define TDICT_FILE_H

#include <tdict/backing.h>

TDICT_BEGIN_DECLS

/** File formats. Each is listed with its name, and the ending of a path that selects it. */
typedef enum tdict_format {
    TDICT_FORMAT_DEFAULT = 0,    /**< By the path's ending, or else native. */
    TDICT_FORMAT_NATIVE = 1,     /**< "native", `.tdict`. See docs/reference/native-format.md. */
    TDICT_FORMAT_MEMMAP_DIR = 2, /**< "memmap", `/`: what tensordict's memmap_() writes. */
    /** "consolidated", `.consolidated`: from tensordict's consolidate(). */
    TDICT_FORMAT_CONSOLIDATED = 3,
    TDICT_FORMAT_TDZ = 4,         /**< "tdz", `.tdz`: a memmap directory as a zip archive. */
    TDICT_FORMAT_SAFETENSORS = 5, /**< "safetensors", `.safetensors`. */
    TDICT_FORMAT_NPY = 6,         /**< "npy", `.npy`: one leaf. */
    TDICT_FORMAT_NPZ = 7,         /**< "npz", `.npz`. */
    TDICT_FORMAT_LZ4 = 8          /**< "lz4", `.lz4`: a compressed snapshot. */
} tdict_format;

/** The format's name; NULL for TDICT_FORMAT_DEFAULT, or if @p format is not a format. */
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
    /** Take only this many rows (0 for all that follow) from `first_row` on. As in a slice, rows
     *  past the end are left out. */
    int64_t first_row, rows;
    /** Bytes of RAM for data that cannot be mapped. The rest goes to a file without a name, in
     *  $TMPDIR or else /var/tmp. 0 is half of the memory that is free. */
    int64_t max_memory;
    /** Called for each pickle that is skipped; may be NULL. */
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
 *  truncated, missing or inconsistent file is refused, and the error names it. A pickle is never
 *  loaded: it is TDICT_E_UNSUPPORTED, unless the flags say to skip it.
 *
 *  The dict holds no descriptor, and keeps its values if the path is removed or saved over. If a
 *  process was killed while saving to this directory, that save is finished first, which needs
 *  write access.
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
    /** A JSON object of strings. NULL keeps the metadata of the file that the dict came from, if
     *  any. */
    const char *metadata;
    /** Called with the bytes of leaves written, every few MiB and at the end; may be NULL. */
    void (*progress)(int64_t done, int64_t total, void *context);
    void *context;
} tdict_save_opts;

/** Write a copy of @p td to @p path, and wait until it is on disk. The memory that this takes does
 *  not grow with the size of the leaves. Anything that the format cannot hold is
 *  TDICT_E_UNSUPPORTED; nothing is silently dropped.
 *
 *  The save is atomic: even after a failure or a kill, the path holds all of the old contents or
 *  all of the new. Existing mappings of the old contents stay valid, and other files in a directory
 *  are kept. Symbolic links are followed. If the call fails in its last steps, the new contents are
 *  in place, and the message says so.
 *
 *  Leaves that are mapped from @p path keep their files, so writes to them still reach it. If that
 *  path is a single file, which the save would have to replace while this process has it mapped to
 *  write, the call is TDICT_E_STATE; but see TDICT_WILL_REOPEN. */
TDICT_API tdict_status tdict_save(const tdict *td, const char *path, const tdict_save_opts *opts);

/** Whether opening @p path would give the very leaves of @p td, in the format and with the metadata
 *  that @p opts asks for. If so, tdict_save() has only to wait for the disk. */
TDICT_API tdict_status tdict_is_saved_at(const tdict *td, const char *path,
                                         const tdict_save_opts *opts, bool *out);

/** Whether writes to some leaf reach the file that is at @p path now, or one in that directory. */
TDICT_API bool tdict_writes_to(const tdict *td, const char *path);

/** @name Metadata and class name
 *  A dict keeps these from the file that it came from, and tdict_save() writes them again. Views
 *  have them too. A lazy stack has those that all its members share. The getters return NULL for
 *  none, and otherwise a string that is valid until the structure changes. Setting either is a
 *  change of structure.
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
