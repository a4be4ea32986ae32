/* Choosing a format, and putting what it writes in place. */
#include "base/opts.h"
#include "io/formats/formats.h"
#include "io/metadata.h"
#include "io/own_path.h"
#include "storage/temp_file.h"

static const struct format {
    const char *name, *ending;
    tdi_write_fn *write; /* NULL for a directory */
    uint32_t flags;
} formats[] = {
    [TDICT_FORMAT_NATIVE] = {"native", ".tdict", tdi_native_write, 0},
    [TDICT_FORMAT_MEMMAP_DIR] = {"memmap", "/", NULL, TDICT_AS_RAGGED | TDICT_STRUCTURE_ONLY},
    [TDICT_FORMAT_CONSOLIDATED] = {"consolidated", ".consolidated", tdi_consolidated_write, 0},
    [TDICT_FORMAT_TDZ] = {"tdz", ".tdz", tdi_tdz_write, TDICT_AS_RAGGED | TDICT_DEFLATE},
    [TDICT_FORMAT_SAFETENSORS] = {"safetensors", ".safetensors", tdi_safetensors_write, 0},
    [TDICT_FORMAT_NPY] = {"npy", ".npy", tdi_npy_write, 0},
    [TDICT_FORMAT_NPZ] = {"npz", ".npz", tdi_npz_write, TDICT_DEFLATE},
    [TDICT_FORMAT_LZ4] = {"lz4", ".lz4", tdi_snapshot_write, 0},
};

const char *tdict_format_name(tdict_format format)
{
    return (size_t)format < TDI_COUNT(formats) ? formats[format].name : NULL;
}

tdict_status tdict_format_from_name(const char *name, tdict_format *out)
{
    TDI_REQUIRE(name);
    TDI_REQUIRE(out);
    for (size_t i = TDICT_FORMAT_NATIVE; i < TDI_COUNT(formats); i++)
        if (strcmp(name, formats[i].name) == 0)
            return *out = (tdict_format)i, TDICT_OK;
    return tdi_fail(TDICT_E_ARG,
                    "no format is called '%s'; there are native, memmap, consolidated, "
                    "tdz, safetensors, npy, npz and lz4",
                    name);
}

tdict_format tdict_format_for_path(const char *path)
{
    for (size_t i = TDICT_FORMAT_NATIVE; path && i < TDI_COUNT(formats); i++) {
        size_t length = strlen(path), ending = strlen(formats[i].ending);
        if (length >= ending && strcasecmp(path + length - ending, formats[i].ending) == 0)
            return (tdict_format)i;
    }
    return TDICT_FORMAT_DEFAULT;
}

static tdict_status check_opts(const char *path, tdict_save_opts *opts)
{
    if (!opts->format)
        opts->format = tdict_format_for_path(path);
    if (!opts->format)
        opts->format = TDICT_FORMAT_NATIVE;
    const char *name = tdict_format_name(opts->format);
    if (!name)
        return tdi_fail(TDICT_E_ARG, "%d is not a tdict_format", (int)opts->format);
    return tdi_in_file(tdi_flags_check(opts->flags, TDICT_NO_REPLACE | formats[opts->format].flags),
                       name);
}

static tdict_status save_file(const tdi_entry_list *all, const char *path, tdi_progress *progress)
{
    const tdict_place place = {
        .name = path, .flags = progress->opts->flags & TDICT_NO_REPLACE ? 0 : TDICT_REPLACE};
    char resolved[PATH_MAX];
    TDI_TEMP_FILE(temp);
    TDI_FILE_SINK(file);
    TDI_TRY(tdi_temp_file_for_place(&place, resolved, &temp));
    tdi_file_sink_begin(&file, temp.fd, progress);
    TDI_TRY(formats[progress->opts->format].write(all, &file));
    TDI_TRY(tdi_file_sink_flush(&file));
    return tdi_temp_file_publish(&temp, resolved, place.flags, true);
}

static tdict_status save_any(const tdi_entry_list *all, const char *path, tdi_progress *progress,
                             bool will_reopen)
{
    if (tdi_entries_are_saved_at(all, path, progress->opts))
        return tdi_sync_leaves(all);
    if (!formats[progress->opts->format].write)
        return tdi_memmap_dir_save(all, path, progress);
    if (!(progress->opts->flags & TDICT_NO_REPLACE))
        TDI_TRY(tdi_check_no_writers(all, path, will_reopen));
    return save_file(all, path, progress);
}

/* What a save of `td` would write, and how. */
static tdict_status prepare(const tdict *td, const char *path, const tdict_save_opts *opts,
                            tdict_save_opts *known, tdi_entry_list *all)
{
    TDI_TRY(TDI_OPTS_READ(known, opts, context));
    known->flags &= ~(uint32_t)TDICT_WILL_REOPEN;
    TDI_TRY(check_opts(path, known));
    TDI_TRY(tdi_list_entries(td, all));
    return tdi_metadata_choose(all, known);
}

tdict_status tdict_save(const tdict *td, const char *path, const tdict_save_opts *opts)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(path);
    tdict_save_opts known;
    TDI_ENTRY_LIST(all);
    TDI_TRY(prepare(td, path, opts, &known, &all));
    tdi_progress progress = {.opts = &known, .total = all.bytes};
    bool will_reopen = opts && opts->flags & TDICT_WILL_REOPEN;
    TDI_TRY(tdi_in_file(save_any(&all, path, &progress, will_reopen), path));
    if (known.progress)
        known.progress(all.bytes, all.bytes, known.context);
    return TDICT_OK;
}

tdict_status tdict_is_saved_at(const tdict *td, const char *path, const tdict_save_opts *opts,
                               bool *out)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(path);
    TDI_REQUIRE(out);
    tdict_save_opts known;
    TDI_ENTRY_LIST(all);
    TDI_TRY(prepare(td, path, opts, &known, &all));
    *out = tdi_entries_are_saved_at(&all, path, &known);
    return TDICT_OK;
}
