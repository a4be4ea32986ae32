/* Opening and saving, whatever the format. */
#include "base/opts.h"
#include "dict/format.h"
#include "dict/sketch.h"
#include "dict/write.h"
#include "io/memmap_dir.h"
#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>

static tdict_status open_native(int fd, const tdict_open_opts *opts, tdict **out)
{
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_AUTO_DICT tdict *td = NULL;
    TDI_TRY(tdi_file_attach(fd, opts->access, TDICT_FILE, &arena));
    TDI_TRY(tdi_arena_open(arena, &td));
    /* Only now, so that a file that is refused is not touched. */
    if (opts->access == TDICT_READ_WRITE && !(opts->flags & TDICT_SPARSE)) {
        struct stat file;
        TDI_TRY(tdi_stat_regular(fd, &file));
        TDI_TRY(tdi_reserve_holes(fd, &file));
    }
    *out = TDI_TAKE(td);
    return TDICT_OK;
}

tdict_status tdict_open(const char *path, const tdict_open_opts *opts, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(path);
    tdict_open_opts known;
    TDI_TRY(tdi_opts_read(&known, sizeof known, opts));
    TDI_TRY(tdi_access_check(known.access));
    TDI_TRY(tdi_flags_check(known.flags, TDICT_SPARSE));
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory >= 0)
        return tdi_memmap_dir_open(directory, path, &known, out);
    int mode = known.access == TDICT_READ_WRITE ? O_RDWR : O_RDONLY;
    TDI_AUTO_CLOSE int fd = open(path, mode | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    return tdi_in_file(fd < 0 ? tdi_fail_os(errno, "cannot open") : open_native(fd, &known, out),
                       path);
}

static tdict_status save_native(const tdict *td, const char *path, unsigned flags)
{
    const tdict_place place = {.struct_size = sizeof place,
                               .backing = TDICT_FILE,
                               .name = path,
                               .flags = flags & TDICT_NO_REPLACE ? 0 : TDICT_REPLACE};
    TDI_AUTO_DICT tdict *copy = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_sketch(td, NULL, &(tdi_sketching){0}, &copy));
    TDI_TRY(tdi_arena_new(copy, &place, false, &arena));
    TDI_TRY(tdi_write_dict(copy, NULL, td, NULL, false));
    return tdi_storage_publish(arena, true);
}

tdict_status tdict_save(const tdict *td, const char *path, const tdict_save_opts *opts)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(path);
    tdict_save_opts known;
    TDI_TRY(tdi_opts_read(&known, sizeof known, opts));
    TDI_TRY(tdi_flags_check(known.flags, TDICT_NO_REPLACE));
    switch (known.format) {
    case TDICT_FORMAT_DEFAULT:
    case TDICT_FORMAT_NATIVE:
        return save_native(td, path, known.flags);
    case TDICT_FORMAT_MEMMAP_DIR:
        return tdi_in_file(tdi_memmap_dir_save(td, path, known.flags), path);
    default:
        return tdi_fail(TDICT_E_ARG, "%d is not a tdict_format", (int)known.format);
    }
}
