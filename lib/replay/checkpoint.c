/* Copying a replay buffer that may be in use. A checkpoint is such a copy in a file. */
#include "replay/ring.h"
#include "replay/torchrl.h"
#include "storage/draft.h"

#include <sys/stat.h>
#include <tdict/file.h>

enum { ROWS_AT_ONCE = 4096, TRIES = 4 };

/* The copy's stamps are the ones from before its rows were read. */
static tdict_status copy_rows(const tdict_replay *from, tdict_replay *to, int64_t first,
                              int64_t count)
{
    for (int64_t slot = first; slot < first + count; slot++) {
        uint64_t stamp = tdi_stamp_at(from, slot);
        atomic_store_explicit(&to->stamps[slot], tdi_is_whole(stamp) ? stamp : 0,
                              memory_order_relaxed);
        if (from->episodes.links)
            atomic_store_explicit(&to->episodes.links[slot], from->episodes.links[slot],
                                  memory_order_relaxed);
    }
    tdi_map rows;
    tdi_map_narrow(&rows, tdi_batch(from->data), 0, first, count);
    return tdi_ring_peek(from, &rows, to->data, &rows, false);
}

static tdict_status vouch_for_row(const tdict_replay *from, tdict_replay *to, int64_t slot)
{
    for (int tries = 0; !tdi_still_holds(from, slot, to->stamps[slot]); tries++) {
        to->stamps[slot] = 0;
        if (tries == TRIES || !tdi_is_whole(tdi_stamp_at(from, slot)))
            break;
        TDI_TRY(copy_rows(from, to, slot, 1));
    }
    return TDICT_OK;
}

static tdict_status copy_ring(const tdict_replay *from, const tdict_place *place, bool durable,
                              tdict_replay **out)
{
    TDI_AUTO_RING tdict_replay *to = NULL;
    TDI_TRY(tdi_ring_new(from->data, from->capacity, &from->settings, place, &to));
    int64_t size = tdict_replay_size(from);
    for (int64_t first = 0; first < size; first += ROWS_AT_ONCE) {
        int64_t count = TDI_MIN(size - first, ROWS_AT_ONCE);
        TDI_TRY(copy_rows(from, to, first, count));
        for (int64_t slot = first; slot < first + count; slot++)
            TDI_TRY(vouch_for_row(from, to, slot));
    }
    /* Only now, so that the cursor is past every id that was copied. */
    to->control->cursor = from->control->cursor;
    to->control->draws = from->control->draws;
    to->control->epoch = from->control->epoch;
    to->control->highest_mass = from->control->highest_mass;
    tdi_priorities_refresh(&to->priorities, 0, size);
    TDI_TRY(tdi_storage_publish(to->arena, durable));
    *out = TDI_TAKE(to);
    return TDICT_OK;
}

tdict_status tdict_replay_save(const tdict_replay *replay, const char *path)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(path);
    if (tdi_still_named(replay->arena->fd, path))
        return tdi_fail(TDICT_E_STATE, "'%s' is the buffer's own file; save to another", path);
    TDI_AUTO_RING tdict_replay *copy = NULL;
    return copy_ring(
        replay,
        TDICT_OPTS(tdict_place, .backing = TDICT_FILE, .name = path, .flags = TDICT_REPLACE), true,
        &copy);
}

tdict_status tdict_replay_load(const char *path, const tdict_place *place, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(path);
    struct stat file;
    if (stat(path, &file) == 0 && S_ISDIR(file.st_mode))
        return tdi_torchrl_load(path, place, out);
    TDI_AUTO_DICT tdict *whole = NULL;
    TDI_AUTO_RING tdict_replay *saved = NULL;
    TDI_TRY(tdict_open(path, NULL, &whole));
    TDI_TRY(tdi_in_file(tdi_ring_adopt(whole, &saved), path));
    return copy_ring(saved, place, false, out);
}
