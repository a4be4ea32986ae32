/* Copying a replay buffer that may be in use. A checkpoint is such a copy in a file. */
#include "base/opts.h"
#include "replay/ring.h"
#include "storage/origin.h"

#include <sys/stat.h>
#include <tdict/inspect.h>

enum { ROWS_AT_ONCE = 4096, TRIES = 4 };

static tdict_status copy_run(const tdict_replay *from, tdict_replay *to, int64_t first, int64_t end)
{
    tdi_map rows;
    tdi_map_narrow(&rows, tdi_batch(from->data), 0, first, end - first);
    return first < end ? tdi_ring_peek(from, &rows, to->data, &rows, false) : TDICT_OK;
}

/* Only whole rows are copied. The copy's stamps are the ones from before its rows were read. */
static tdict_status copy_rows(const tdict_replay *from, tdict_replay *to, int64_t first,
                              int64_t count)
{
    int64_t end = first + count;
    for (int64_t slot = first; slot < end; slot++) {
        uint64_t stamp = tdi_verified_stamp_at(from, slot);
        atomic_store_explicit(&to->stamps[slot], tdi_is_whole(stamp) ? stamp : 0,
                              memory_order_relaxed);
        if (!tdi_is_whole(stamp)) {
            TDI_TRY(copy_run(from, to, first, slot));
            first = slot + 1;
        } else if (from->episodes.links) {
            atomic_store_explicit(&to->episodes.links[slot], from->episodes.links[slot],
                                  memory_order_relaxed);
        }
    }
    return copy_run(from, to, first, end);
}

static tdict_status erase_row(tdict_replay *ring, int64_t slot)
{
    TDI_TXN(txn);
    tdi_map row;
    ring->stamps[slot] = 0;
    tdi_map_narrow(&row, tdi_batch(ring->data), 0, slot, 1);
    TDI_TRY(tdi_txn_fill(&txn, ring->data, &row, NULL, NULL));
    return tdi_txn_commit(&txn);
}

static tdict_status verify_row(const tdict_replay *from, tdict_replay *to, int64_t slot)
{
    for (int tries = 0; to->stamps[slot] && !tdi_still_holds(from, slot, to->stamps[slot]);
         tries++) {
        TDI_TRY(erase_row(to, slot));
        if (tries < TRIES)
            TDI_TRY(copy_rows(from, to, slot, 1));
    }
    if (to->stamps[slot])
        tdi_recovery_checksum_rows(to, slot, tdi_tag_in(to->stamps[slot]), 1);
    return TDICT_OK;
}

/* In the first lap the copy ends with its last row, so that its size counts none that came later.
 */
static int64_t cursor_of_copy(const tdict_replay *from, const tdict_replay *to, int64_t size)
{
    int64_t cursor = tdict_replay_cursor(from), end = 0;
    for (int64_t slot = 0; slot < size; slot++)
        if (to->stamps[slot])
            end = TDI_MAX(end, tdi_id_of(from, cursor, slot, to->stamps[slot]) + 1);
    return end > from->capacity ? cursor : end;
}

static void report(const tdict_save_opts *saving, const tdict_replay *from, int64_t done,
                   int64_t rows)
{
    if (!saving || !saving->progress)
        return;
    int64_t row_bytes = tdict_bytes(from->data) / from->capacity;
    saving->progress(done * row_bytes, rows * row_bytes, saving->context);
}

/* `saving` is NULL unless the copy is a checkpoint. */
static tdict_status copy_ring(const tdict_replay *from, const tdict_place *place,
                              const tdict_save_opts *saving, tdict_replay **out)
{
    TDI_AUTO_RING tdict_replay *to = NULL;
    TDI_TRY(tdi_ring_new(from->data, from->capacity, &from->settings, place, &to));
    int64_t size = tdict_replay_size(from);
    for (int64_t first = 0; first < size; first += ROWS_AT_ONCE) {
        int64_t count = TDI_MIN(size - first, ROWS_AT_ONCE);
        report(saving, from, first, size);
        TDI_TRY(copy_rows(from, to, first, count));
        for (int64_t slot = first; slot < first + count; slot++)
            TDI_TRY(verify_row(from, to, slot));
    }
    /* Only now, so that the cursor is past every id that was copied. */
    to->control->cursor = cursor_of_copy(from, to, size);
    to->control->draws = from->control->draws;
    to->control->epoch = from->control->epoch;
    to->control->highest =
        from->settings.version == 1 ? TDI_HIGHEST_UNKNOWN : from->control->highest;
    tdi_priorities_refresh(&to->priorities, 0, size);
    if (!saving)
        TDI_TRY(tdi_recovery_begin_writing(to));
    TDI_TRY(tdi_storage_publish(to->arena, saving != NULL));
    report(saving, from, size, size);
    *out = TDI_TAKE(to);
    return TDICT_OK;
}

tdict_status tdict_replay_save(const tdict_replay *replay, const char *path,
                               const tdict_save_opts *opts)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(path);
    tdict_save_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, context));
    TDI_TRY(tdi_flags_check(known.flags, TDICT_NO_REPLACE));
    tdict_format format = known.format ? known.format : tdict_format_for_path(path);
    if ((format && format != TDICT_FORMAT_NATIVE) || known.metadata)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "'%s': a buffer is saved only as a native file, without metadata", path);
    if (tdi_storage_is_at(replay->arena, path))
        return tdi_fail(TDICT_E_STATE, "'%s' is the buffer's own file; save to another", path);
    const tdict_place place = {.struct_size = sizeof place,
                               .backing = TDICT_FILE,
                               .name = path,
                               .flags = known.flags & TDICT_NO_REPLACE ? 0 : TDICT_REPLACE};
    TDI_AUTO_RING tdict_replay *copy = NULL;
    return copy_ring(replay, &place, &known, &copy);
}

tdict_status tdict_replay_load(const char *path, const tdict_place *place, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(path);
    struct stat file;
    if (stat(path, &file) == 0 && S_ISDIR(file.st_mode))
        return tdict_replay_import(path, place, NULL, out);
    TDI_AUTO_RING tdict_replay *saved = NULL;
    TDI_TRY(tdi_ring_open(path, TDICT_READ_ONLY, 0, &saved));
    return copy_ring(saved, place, NULL, out);
}
