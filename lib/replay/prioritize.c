/* Setting priorities, and choosing that of new rows.
 *
 * A new row inherits the highest priority that was set on a row still in the ring. Inherited ones
 * do not count, or an outlier would be handed down for ever. One word records the row that has the
 * highest, and when that row no longer has it, the next writer searches the tree. The larger that
 * row's share of the total, the more often it is drawn and so lowered, but the more of the tree the
 * search prunes. So the cost for each sample does not grow with the ring. */
#include "replay/gpu/gpu.h"

#include <inttypes.h>
#include <math.h>

/* A record is the top 24 bits of a mass, and then a position. It is 0 if no mass is over that of
 * priority 1. */
enum { POSITION_BITS = TDI_LINK_DISTANCE_BITS, DROPPED_BITS = 31 - (64 - POSITION_BITS) };

/* Under falling priorities the highest would always be the next to leave, so a search that follows
 * an eviction passes over the oldest rows. */
enum { MOST_SEARCHES_PER_LAP = 256 };

uint32_t tdi_mass_of(const tdi_ring_settings *settings, double priority)
{
    double sum = priority + settings->eps;
    return tdi_mass_bits(settings->alpha == 1 ? sum : pow(sum, settings->alpha));
}

static uint64_t record_of(uint32_t mass, int64_t slot)
{
    return (uint64_t)(mass >> DROPPED_BITS) << POSITION_BITS | (uint64_t)slot;
}

typedef struct search {
    const tdict_replay *ring;
    int64_t newest, oldest_age; /* a position; how far back from it to look */
    uint32_t mass;
    int64_t slot, age;
} search;

/* Of equal masses it takes the newest, which stays longest. */
static void search_under(search *self, int level, int64_t node)
{
    const tdi_priorities *tree = &self->ring->priorities;
    int64_t end = TDI_MIN((node + 1) * TDI_FAN_OUT, tree->width[level - 1]);
    for (int64_t child = node * TDI_FAN_OUT; child < end; child++) {
        uint32_t mass = tdi_own_mass(
            atomic_load_explicit(&tree->level[level - 1][child], memory_order_relaxed));
        if (mass < self->mass)
            continue;
        if (level > 1) {
            search_under(self, level - 1, child);
            continue;
        }
        int64_t age = self->newest - child + (child > self->newest ? self->ring->capacity : 0);
        if (age < self->oldest_age && (mass > self->mass || age < self->age)) {
            self->mass = mass;
            self->slot = child;
            self->age = age;
        }
    }
}

uint32_t tdi_mass_of_new_rows(const tdict_replay *ring)
{
    uint64_t record = ring->priorities.levels && !ring->gpu ? ring->control->highest : 0;
    if (!record)
        return ring->default_mass;
    int64_t capacity = ring->capacity, slot = (int64_t)(record % (1ull << POSITION_BITS));
    uint32_t mass = slot < capacity ? tdi_own_mass(tdi_stamp_at(ring, slot)) : 0;
    if (mass && record_of(mass, slot) == record)
        return mass | TDI_INHERITED;
    bool evicted = !mass && slot < capacity;
    search best = {ring, (tdict_replay_cursor(ring) - 1) % capacity,
                   capacity - (evicted ? capacity / MOST_SEARCHES_PER_LAP : 0), ring->default_mass,
                   .slot = -1};
    search_under(&best, ring->priorities.levels - 1, 0);
    atomic_compare_exchange_strong(&ring->control->highest, &record,
                                   best.slot < 0 ? 0 : record_of(best.mass, best.slot));
    return best.slot < 0 ? best.mass : best.mass | TDI_INHERITED;
}

void tdi_note_mass(const tdict_replay *ring, int64_t slot, uint32_t mass)
{
    if (mass > ring->default_mass)
        tdi_raise(&ring->control->highest, record_of(mass, slot));
}

tdict_status tdi_check_priorities(const tdict_replay *ring, const float *priorities, int64_t count)
{
    if (!ring->priorities.levels)
        return tdi_no_priorities();
    for (int64_t i = 0; i < count; i++)
        if (!(priorities[i] >= 0) || isinf(priorities[i]))
            return tdi_fail(TDICT_E_ARG,
                            "priority %" PRId64 " is %g; it must be finite and not negative", i,
                            priorities[i]);
    return TDICT_OK;
}

static tdict_status check_ids(const tdict_replay *ring, const int64_t *ids, const float *priorities,
                              int64_t count)
{
    if (!ring->priorities.levels)
        return tdi_no_priorities();
    if (count < 0 || (count && (!ids || !priorities)))
        return tdi_fail(TDICT_E_ARG, "%" PRId64 " priorities, or NULL for them or their ids",
                        count);
    int64_t cursor = tdict_replay_cursor(ring);
    for (int64_t i = 0; i < count; i++)
        if (ids[i] < TDICT_NO_ROW || ids[i] >= cursor)
            return tdi_fail(TDICT_E_INDEX, "no row has had id %" PRId64, ids[i]);
    return TDICT_OK;
}

static tdict_status check_update(const tdict_replay *ring, const int64_t *ids,
                                 const float *priorities, int64_t count)
{
    TDI_TRY(tdi_ring_check_writable(ring));
    TDI_TRY(check_ids(ring, ids, priorities, count));
    return tdi_check_priorities(ring, priorities, count);
}

static bool set_mass(const tdict_replay *ring, int64_t slot, int64_t lap, uint32_t mass)
{
    for (uint64_t stamp; tdi_holds_lap(stamp = tdi_stamp_after_rewrite(ring, slot), lap);)
        if (atomic_compare_exchange_weak(&ring->stamps[slot], &stamp,
                                         tdi_stamp((uint32_t)lap, mass)))
            return true;
    return false;
}

tdict_status tdi_set_priorities(tdict_replay *replay, const int64_t *ids, const float *priorities,
                                int64_t count)
{
    enum { AT_ONCE = 256 };
    TDI_TRY(check_update(replay, ids, priorities, count));
    if (replay->gpu)
        return tdi_gpu_set_priorities(replay, TDICT_ARRAY(ids, TDICT_INT64, TDICT_SHAPE(count)),
                                      TDICT_ARRAY(priorities, TDICT_FLOAT32, TDICT_SHAPE(count)),
                                      NULL);
    uint64_t highest = 0;
    for (int64_t first = 0, slots[AT_ONCE]; first < count; first += AT_ONCE) {
        int64_t some = TDI_MIN(count - first, AT_ONCE);
        uint32_t masses[AT_ONCE];
        for (int64_t i = 0; i < some; i++) {
            slots[i] = TDI_MAX(ids[first + i], 0) % replay->capacity;
            __builtin_prefetch(&replay->stamps[slots[i]], 1);
            masses[i] = tdi_mass_of(&replay->settings, priorities[first + i]);
        }
        for (int64_t i = 0; i < some; i++)
            if (ids[first + i] != TDICT_NO_ROW &&
                set_mass(replay, slots[i], ids[first + i] / replay->capacity, masses[i]) &&
                masses[i] > replay->default_mass)
                highest = TDI_MAX(highest, record_of(masses[i], slots[i]));
        tdi_priorities_refresh_each(&replay->priorities, slots, some);
    }
    tdi_raise(&replay->control->highest, highest);
    return TDICT_OK;
}

tdict_status tdict_replay_set_priorities(tdict_replay *replay, const int64_t *ids,
                                         const float *priorities, int64_t count)
{
    TDI_REQUIRE(replay);
    TDI_TRY(tdi_pending_priorities_check(replay->pending_priorities, true));
    return tdi_set_priorities(replay, ids, priorities, count);
}

static float priority_of(const tdict_replay *ring, int64_t id)
{
    uint64_t stamp = id == TDICT_NO_ROW ? 0 : tdi_verified_stamp_at(ring, id % ring->capacity);
    if (!tdi_holds_lap(stamp, id / ring->capacity))
        return NAN;
    double sum = pow(tdi_mass_in(stamp), 1 / ring->settings.alpha);
    return (float)fmax(sum - ring->settings.eps, 0);
}

tdict_status tdict_replay_get_priorities(tdict_replay *replay, const int64_t *ids,
                                         float *priorities, int64_t count)
{
    TDI_REQUIRE(replay);
    if (replay->gpu)
        return tdi_fail(TDICT_E_UNSUPPORTED, "the priorities of a buffer on a GPU cannot be read");
    TDI_TRY(tdi_pending_priorities_check(replay->pending_priorities, true));
    TDI_TRY(check_ids(replay, ids, priorities, count));
    for (int64_t i = 0; i < count; i++)
        priorities[i] =
            ids[i] % replay->capacity < replay->positions ? priority_of(replay, ids[i]) : NAN;
    return TDICT_OK;
}

static tdict_status check_arrays(const tdict_array *ids, const tdict_array *priorities)
{
    TDI_TRY(tdi_array_check(ids));
    TDI_TRY(tdi_array_check(priorities));
    if (!tdi_is_integer(ids->dtype) || tdi_family_of(priorities->dtype) > TDI_FLOAT)
        return tdi_fail(TDICT_E_DTYPE, "ids are integers and priorities real, not %s and %s",
                        tdict_dtype_name(ids->dtype), tdict_dtype_name(priorities->dtype));
    int64_t count = tdi_numel(tdi_array_shape(priorities));
    if (count != 1 && count != tdi_numel(tdi_array_shape(ids)))
        return tdi_fail(TDICT_E_SHAPE, "priorities of shape %s for ids of shape %s",
                        TDI_SHOW(tdi_array_shape(priorities)), TDI_SHOW(tdi_array_shape(ids)));
    return TDICT_OK;
}

tdict_status tdict_replay_set_priorities_async(tdict_replay *replay, const tdict_array *ids,
                                               const tdict_array *priorities, void *stream)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(ids);
    TDI_REQUIRE(priorities);
    TDI_TRY(check_update(replay, NULL, NULL, 0));
    TDI_TRY(check_arrays(ids, priorities));
    tdict_array each;
    if (tdi_numel(tdi_array_shape(priorities)) == 1) {
        each = *priorities;
        each.rank = 1;
        each.shape[0] = tdi_numel(tdi_array_shape(ids));
        each.strides[0] = 0;
        priorities = &each;
    }
    if (replay->gpu)
        return tdi_gpu_set_priorities(replay, ids, priorities, &(tdi_stream){stream});
    return tdi_priorities_download(replay, ids, priorities, stream);
}
