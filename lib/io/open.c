/* Telling a path's format from its contents, and what every format's dict then has in common. */
#include "base/opts.h"
#include "dict/arena/arena.h"
#include "dict/arena/format.h"
#include "dict/backing/backing.h"
#include "dict/edit/lock.h"
#include "io/codec/zip.h"
#include "io/formats/formats.h"
#include "io/formats/memmap_dir.h"
#include "io/metadata.h"
#include "storage/mapping.h"

#include <fcntl.h>

#define MAGIC(text) ((tdi_name){text, sizeof(text) - 1})

static tdict_status refuse_writes(const tdi_reader *reader, const char *what)
{
    if (reader->opts.access != TDICT_READ_WRITE)
        return TDICT_OK;
    return tdi_fail(TDICT_E_UNSUPPORTED, "%s cannot be changed in place; open it copy-on-write",
                    what);
}

/* The root of the directory in an archive: its own, or the one folder that it was made from. */
static bool find_tdz_root(const tdi_zip *zip, tdi_name *folder)
{
    *folder = tdi_name_of("");
    if (tdi_zip_find(zip, tdi_name_of(TDI_META_FILE)))
        return true;
    for (const tdi_zip_member *it = zip->members; it != zip->members + zip->count; it++) {
        *folder = (tdi_name){it->name.text, it->name.length - strlen("/" TDI_META_FILE)};
        if (tdi_name_ends_with(it->name, "/" TDI_META_FILE) && folder->length &&
            !memchr(folder->text, '/', folder->length))
            return true;
    }
    return false;
}

static tdict_status read_archive(tdi_reader *reader, tdict **out)
{
    TDI_ZIP(zip);
    tdi_name folder;
    TDI_TRY(refuse_writes(reader, "a zip archive, which has checksums,"));
    TDI_TRY(tdi_zip_open(reader, &zip));
    if (tdi_is_npz(&zip))
        return tdi_npz_read(reader, &zip, out);
    if (find_tdz_root(&zip, &folder)) {
        reader->format = TDICT_FORMAT_TDZ;
        return tdi_tdz_read(reader, &zip, folder, out);
    }
    for (size_t i = 0; i < zip.count; i++)
        if (tdi_name_ends_with(zip.members[i].name, "/data.pkl"))
            return tdi_fail(TDICT_E_UNSUPPORTED,
                            "torch.save() wrote it, as a Python pickle, which is "
                            "never loaded; save it as safetensors");
    return tdi_npz_read(reader, &zip, out);
}

static tdict_status read_snapshot(tdi_reader *reader, tdict **out)
{
    TDI_TRY(refuse_writes(reader, "a snapshot"));
    return tdi_snapshot_read(reader, out);
}

static tdict_status read_native(tdi_reader *reader, tdict **out)
{
    return tdi_arena_open(reader->file, out);
}

static tdi_read_fn *recognise_start(tdi_name bytes, tdict_format *format)
{
    static const struct {
        tdi_name magic;
        tdict_format format;
        tdi_read_fn *read;
    } known[] = {
        {{TDI_MAGIC, TDI_MAGIC_BYTES}, TDICT_FORMAT_NATIVE, read_native},
        {{TDI_SNAPSHOT_MAGIC, sizeof TDI_SNAPSHOT_MAGIC - 1}, TDICT_FORMAT_LZ4, read_snapshot},
        {{TDI_NPY_MAGIC, sizeof TDI_NPY_MAGIC - 1}, TDICT_FORMAT_NPY, tdi_npy_read},
        {{"PK\3\4", 4}, TDICT_FORMAT_NPZ, read_archive},
        {{"PK\5\6", 4}, TDICT_FORMAT_NPZ, read_archive},
    };
    for (size_t i = 0; i < TDI_COUNT(known); i++)
        if (memcmp(bytes.text, known[i].magic.text, TDI_MIN(bytes.length, known[i].magic.length)) ==
            0)
            return *format = known[i].format, known[i].read;
    *format = TDICT_FORMAT_SAFETENSORS;
    if (tdi_is_safetensors(bytes))
        return tdi_safetensors_read;
    return tdi_json_may_be_object(bytes) ? tdi_shards_read : NULL;
}

static tdict_status explain_unknown(tdi_name bytes)
{
    if (bytes.length > 2 && bytes.text[0] == '\x80' && bytes.text[1] >= 2 && bytes.text[1] <= 5 &&
        (bytes.text[bytes.length - 1] == '.' || bytes.text[2] == '\x8A'))
        return tdi_fail(TDICT_E_UNSUPPORTED, "it is a Python pickle, which is never loaded");
    if (tdi_name_starts_with(bytes, MAGIC("version https://git-lfs")))
        return tdi_damaged("it is only a Git LFS pointer; fetch the file with 'git lfs pull'");
    return tdi_damaged(
        "not a tdict file, nor one of tensordict's, safetensors' or NumPy's; or it has "
        "been cut short");
}

/* A consolidated file starts with its first leaf, which can look like anything. */
static tdict_status read_file(tdi_reader *reader, tdict **out)
{
    TDI_TRY(tdi_reader_map(reader, AT_FDCWD, reader->path, &reader->file));
    tdi_name bytes = {reader->file->base, (size_t)reader->file->size};
    tdi_read_fn *read = recognise_start(bytes, &reader->format);
    /* The other formats check their exact length, but anything may follow a zip archive. */
    if (read == read_archive && tdi_is_consolidated(bytes))
        read = NULL;
    tdict_status status = read ? read(reader, out) : explain_unknown(bytes);
    if (!status || status == TDICT_E_NO_MEMORY || !tdi_is_consolidated(bytes))
        return status;
    tdict_release(TDI_TAKE(*out));
    tdi_storage_drop(TDI_TAKE(reader->placeholder), 1);
    reader->format = TDICT_FORMAT_CONSOLIDATED;
    reader->budget = TDI_STRUCTURE_BUDGET;
    reader->named_in_error = false;
    return tdi_consolidated_read(reader, out);
}

/* A model's directory stands for its weights. */
static tdict_status read_directory(tdi_reader *reader, int directory, tdi_buffer *inner,
                                   tdict **out)
{
    static const char *const weights[] = {"model.safetensors.index.json", "model.safetensors"};
    bool has_meta = faccessat(directory, TDI_META_FILE, F_OK, 0) == 0;
    for (size_t i = 0; !has_meta && i < TDI_COUNT(weights); i++)
        if (faccessat(directory, weights[i], F_OK, 0) == 0) {
            tdi_buffer_printf(inner, "%s/%s", reader->path, weights[i]);
            TDI_TRY(tdi_buffer_status(inner));
            reader->path = inner->data;
            return read_file(reader, out);
        }
    if (!has_meta && faccessat(directory, "buffer_metadata.json", F_OK, 0) == 0)
        return tdi_damaged("it is a TorchRL replay buffer; tdict_replay_load() reads that, and its "
                           "'storage' holds the rows");
    reader->format = TDICT_FORMAT_MEMMAP_DIR;
    return tdi_memmap_dir_read(reader, out);
}

static tdict_status read_anything(tdi_reader *reader, tdi_buffer *inner_path, tdict **out)
{
    TDI_AUTO_CLOSE int directory =
        TDI_RETRY(open(reader->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return tdi_as_format_error(directory < 0 ? read_file(reader, out)
                                             : read_directory(reader, directory, inner_path, out));
}

static tdict_status keep_wanted(const tdict_open_opts *opts, tdict **td)
{
    TDI_AUTO_DICT tdict *some_keys = NULL;
    TDI_AUTO_DICT tdict *some_rows = NULL;
    if (opts->key_count) {
        TDI_TRY(tdict_select(*td, opts->keys, opts->key_count, 0, &some_keys));
        TDI_SWAP(*td, some_keys);
    }
    if (opts->first_row || opts->rows) {
        int64_t end = opts->rows && opts->rows < INT64_MAX - opts->first_row
                          ? opts->first_row + opts->rows
                          : TDICT_END;
        if (!(*td)->map.rank)
            return tdi_fail(TDICT_E_INDEX, "it has no batch dims, and so no rows");
        TDI_TRY(tdict_index(*td, TDICT_RANGE(opts->first_row, end), &some_rows));
        TDI_SWAP(*td, some_rows);
    }
    return TDICT_OK;
}

static tdict_status expand_wanted(tdi_reader *reader, tdict **td)
{
    if (reader->opts.flags & TDICT_STRUCTURE_ONLY)
        return TDICT_OK;
    if (!reader->placeholder) {
        tdict_status status = tdi_each_storage(*td, tdi_expand_if_compressed, NULL);
        reader->named_in_error = status;
        return status;
    }
    TDI_AUTO_DICT tdict *expanded = NULL;
    TDI_TRY(tdi_snapshot_expand(reader, *td, &expanded));
    TDI_SWAP(*td, expanded);
    return TDICT_OK;
}

static tdict_status reserve_holes(void *context, tdi_storage *storage)
{
    const tdi_reader *reader = context;
    if (!tdi_origin_of(storage, &(tdi_origin){0}))
        return TDICT_OK;
    const tdi_header *header =
        reader->format == TDICT_FORMAT_NATIVE ? tdi_header_in(storage) : NULL;
    return tdi_reserve_holes(storage, header ? (int64_t)tdi_slot_bytes(header) : 0);
}

/* A dict with no leaves is given file backing too. */
static tdict_status finish_opening(tdi_reader *reader, tdict *td)
{
    const tdict_open_opts *opts = &reader->opts;
    /* Only now, so that a file that is refused is not touched. */
    if (opts->access == TDICT_READ_WRITE && !(opts->flags & TDICT_SPARSE))
        TDI_TRY(tdi_each_storage(td, reserve_holes, reader));
    if (tdict_backing_of(td) == TDICT_HEAP) {
        TDI_AUTO_STORAGE tdi_storage *home = NULL;
        TDI_TRY(tdi_heap_new(0, false, &home));
        tdi_reader_adopt(reader, home);
        tdi_arena_hold(td, home);
    }
    tdi_mark_locked(td);
    TDI_TRY(tdi_metadata_copy(td, opts->metadata));
    if (opts->format)
        *opts->format = reader->format;
    return TDICT_OK;
}

static tdict_status check_opts(const tdict_open_opts *opts)
{
    TDI_TRY(tdi_access_check(opts->access));
    if (opts->first_row < 0 || opts->rows < 0 || opts->max_memory < 0)
        return tdi_fail(TDICT_E_ARG, "'first_row', 'rows' and 'max_memory' cannot be negative");
    if (!opts->keys != !opts->key_count)
        return tdi_fail(TDICT_E_ARG, "'keys' and 'key_count' go together");
    for (size_t i = 0; i < opts->key_count; i++)
        TDI_TRY(tdi_key_check(opts->keys[i]));
    return tdi_flags_check(opts->flags, TDICT_SPARSE | TDICT_SKIP_PICKLES | TDICT_VERIFY |
                                            TDICT_STRUCTURE_ONLY | TDICT_ALIGN);
}

static void free_reader(tdi_reader *reader)
{
    tdi_storage_drop(reader->file, 1);
    tdi_storage_drop(reader->placeholder, 1);
}

tdict_status tdict_open(const char *path, const tdict_open_opts *opts, tdict **out)
{
    TDI_CLEANUP(free_reader) tdi_reader reader = {.path = path, .budget = TDI_STRUCTURE_BUDGET};
    tdict_status status = TDI_OPTS_READ(&reader.opts, opts, metadata);
    if (reader.opts.metadata)
        *reader.opts.metadata = NULL;
    TDI_RESULT(out);
    TDI_TRY(status);
    TDI_REQUIRE(path);
    TDI_TRY(check_opts(&reader.opts));
    TDI_BUFFER(inner_path);
    TDI_AUTO_DICT tdict *td = NULL;
    status = read_anything(&reader, &inner_path, &td);
    if (!status)
        status = keep_wanted(&reader.opts, &td);
    if (!status)
        status = expand_wanted(&reader, &td);
    if (!status)
        status = finish_opening(&reader, td);
    if (status)
        return reader.named_in_error ? status : tdi_in_file(status, reader.path);
    *out = TDI_TAKE(td);
    return TDICT_OK;
}
