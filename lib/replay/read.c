/* Reading a replay buffer's rows by position. */
#include "base/opts.h"
#include "dict/write/write.h"
#include "replay/ring.h"

#include <inttypes.h>

/* `dead` caches the id of the last writer found dead, which saves a system call for each row of a
 * claim. */
static bool is_being_written(const tdict_replay *ring, uint64_t stamp, uint32_t *dead)
{
    if (tdi_is_whole(stamp) || !stamp || tdi_tag_in(stamp) == *dead)
        return false;
    if (tdi_writer_is_alive(ring->arena->fd, tdi_tag_in(stamp)))
        return true;
    *dead = tdi_tag_in(stamp);
    return false;
}

int64_t tdict_replay_first_gap(const tdict_replay *replay)
{
    uint32_t dead = 0;
    for (int64_t slot = 0, size = tdict_replay_size(replay); slot < size; slot++) {
        uint64_t stamp = tdi_verified_stamp_at(replay, slot);
        if (!tdi_is_whole(stamp) && !is_being_written(replay, stamp, &dead))
            return slot;
    }
    return -1;
}

typedef struct reading {
    const tdict_replay *ring;
    const tdict *out;
    bool skip_missing;
    tdi_picks *picks;
    uint64_t *stamps; /* from before each row was copied */
    uint32_t dead;
    tdi_waiter waiter;
} reading;

static void map_rows(const reading *self, int64_t first, int64_t count, tdi_map *from, tdi_map *to)
{
    tdi_map_through_picks(from, TDICT_SHAPE(count), self->picks);
    from->first_pick = first;
    tdi_map_narrow(to, tdi_batch(self->out), 0, first, count);
}

static tdict_status copy_rows(reading *self, int64_t first, int64_t count)
{
    for (int64_t i = first; i < first + count; i++)
        self->stamps[i] = tdi_verified_stamp_at(self->ring, self->picks->coords[i]);
    TDI_MAP(from);
    tdi_map to;
    map_rows(self, first, count, &from, &to);
    return tdi_ring_peek(self->ring, &from, self->out, &to, self->skip_missing);
}

/* Copy a row again until it is whole. Its stamp is left 0 if it has no writer to wait for. */
static tdict_status recopy_row(reading *self, int64_t row)
{
    int64_t slot = self->picks->coords[row];
    for (int tries = 0; !tdi_still_holds(self->ring, slot, self->stamps[row]); tries++) {
        uint64_t stamp = tdi_verified_stamp_at(self->ring, slot);
        self->stamps[row] = 0;
        if (!tdi_is_whole(stamp) && !is_being_written(self->ring, stamp, &self->dead))
            break;
        tdict_status status = tries || !tdi_is_whole(stamp) ? tdi_waiter_backoff(&self->waiter) : 0;
        if (status)
            return status == TDICT_E_TIMEOUT ? TDICT_OK : status;
        TDI_TRY(copy_rows(self, row, 1));
    }
    return TDICT_OK;
}

/* Move the whole rows to the front of `out`. The picks become their present places there. */
static tdict_status close_gaps(reading *self, int64_t *ids, int64_t *count)
{
    tdi_picks *picks = self->picks;
    int64_t kept = 0, cursor = tdict_replay_cursor(self->ring);
    for (int64_t row = 0; row < picks->count; row++) {
        if (!self->stamps[row])
            continue;
        if (ids)
            ids[kept] = tdi_id_of(self->ring, cursor, picks->coords[row], self->stamps[row]);
        picks->coords[kept++] = row;
    }
    *count = kept;
    if (kept == picks->count)
        return TDICT_OK;
    picks->max = picks->count - 1;
    picks->count = kept;
    TDI_MAP(from);
    tdi_map to;
    map_rows(self, 0, kept, &from, &to);
    return tdi_write_dict(self->out, &to, self->out, &from, false);
}

tdict_status tdict_replay_read(const tdict_replay *replay, const int64_t *positions, tdict *out,
                               uint32_t flags, double timeout, int64_t *ids, int64_t *count)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(out);
    TDI_REQUIRE(count);
    TDI_TRY(tdi_flags_check(flags, TDICT_SKIP_MISSING));
    TDI_TRY(tdi_ring_check_batch(replay, out, 1));
    int64_t rows = out->map.size[0], size = tdict_replay_size(replay);
    if (rows)
        TDI_REQUIRE(positions);
    TDI_AUTO_PICKS tdi_picks *picks = NULL;
    TDI_TRY(tdi_picks_new(2 * rows, 1, &picks)); /* the stamps lie behind them */
    picks->count = rows;
    picks->max = replay->capacity - 1;
    for (int64_t i = 0; i < rows; i++) {
        if (positions[i] < 0 || positions[i] >= size)
            return tdi_fail(TDICT_E_INDEX,
                            "no position %" PRId64 " in a buffer of %" PRId64 " rows", positions[i],
                            size);
        picks->coords[i] = positions[i];
    }
    reading self = {
        replay, out, flags, picks, (uint64_t *)picks->coords + rows, .waiter.timeout = timeout};
    TDI_TRY(copy_rows(&self, 0, rows));
    for (int64_t row = 0; row < rows; row++)
        TDI_TRY(recopy_row(&self, row));
    return close_gaps(&self, ids, count);
}
