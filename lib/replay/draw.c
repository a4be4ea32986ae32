#include "replay/draw.h"

#include "base/random.h"

/* After enough random misses to cost about as much, every slot is scanned. */
enum { FEWEST_MISSES = 64, SLOTS_PER_MISS = 16 };

/* Fill in the unit that ends at `slot`, if all of it is there. */
static bool take_unit(const tdi_draw *self, int64_t unit, int64_t slot)
{
    const tdict_replay *ring = self->ring;
    int64_t *slots = self->slots + unit * self->length;
    uint64_t *stamps = self->stamps + unit * self->length;
    uint64_t stamp = tdi_stamp_at(ring, slot);
    for (int64_t step = self->length - 1, lap = tdi_tag_in(stamp); tdi_holds_lap(stamp, lap);
         step--) {
        slots[step] = slot;
        stamps[step] = stamp;
        if (!step)
            return true;
        uint64_t link = atomic_load_explicit(&ring->episodes.links[slot], memory_order_relaxed);
        int64_t back = tdi_distance_back(link);
        if (tdi_steps_before(link) < TDI_MIN(step, TDI_MOST_STEPS) || back >= ring->capacity)
            return false;
        lap -= back > slot;
        slot += back > slot ? ring->capacity - back : -back;
        stamp = tdi_stamp_at(ring, slot);
    }
    return false;
}

/* Scan the slots, and return whether there is anything to draw. It uses `unit` for scratch. */
static bool scan_slots(tdi_draw *self, int64_t unit, int64_t size)
{
    bool prioritized = self->sampler == TDICT_SAMPLE_PRIORITIZED, found = false;
    self->misses = 0;
    if (prioritized)
        tdi_priorities_refresh(&self->ring->priorities, 0, self->ring->capacity);
    tdi_buffer_free(&self->ends);
    for (int64_t slot = 0; slot < size && !(found && prioritized); slot++)
        if (take_unit(self, unit, slot)) {
            found = true;
            tdi_buffer_append(&self->ends, &slot, sizeof slot);
        }
    return found;
}

static int64_t try_a_slot(tdi_draw *self, int64_t size)
{
    int64_t slot, known = self->ends.failed ? 0 : (int64_t)TDI_ITEMS(&self->ends, int64_t);
    if (self->sampler == TDICT_SAMPLE_PRIORITIZED)
        tdi_priorities_draw(&self->ring->priorities, &self->random, &slot, 1);
    else if (known)
        slot = ((int64_t *)self->ends.data)[tdi_random_below(&self->random, known)];
    else
        slot = tdi_random_below(&self->random, size);
    return slot;
}

/* If one unit needs a second scan, writers are too quick. Fail, so that the caller's timeout
 * applies. */
static bool draw_unit(tdi_draw *self, int64_t unit)
{
    int64_t size = tdict_replay_size(self->ring);
    for (bool scanned = false;;) {
        int64_t slot = try_a_slot(self, size);
        if (slot >= 0 && take_unit(self, unit, slot))
            return true;
        if (++self->misses < FEWEST_MISSES + size / SLOTS_PER_MISS)
            continue;
        if (scanned || !scan_slots(self, unit, size))
            return false;
        scanned = true;
    }
}

/* Draw a slot for every unit before reading any stamp, so that the cache misses overlap. */
static int64_t draw_independent(tdi_draw *self, int64_t size)
{
    tdict_replay *ring = self->ring;
    if (self->sampler == TDICT_SAMPLE_PRIORITIZED) {
        tdi_priorities_scrub(&ring->priorities, &ring->control->scrubbed, size, self->units);
        tdi_priorities_draw(&ring->priorities, &self->random, self->slots, self->units);
    } else {
        for (int64_t unit = 0; unit < self->units; unit++) {
            int64_t slot = self->slots[unit * self->length] = tdi_random_below(&self->random, size);
            __builtin_prefetch(&ring->stamps[slot]);
            if (self->length > 1)
                __builtin_prefetch(&ring->episodes.links[slot]);
        }
    }
    for (int64_t unit = 0; unit < self->units; unit++) {
        int64_t slot = self->slots[unit * self->length];
        if (TDI_LIKELY(self->length == 1 && slot >= 0) &&
            tdi_is_whole(self->stamps[unit] = tdi_stamp_at(ring, slot)))
            continue;
        if ((slot < 0 || !take_unit(self, unit, slot)) && !draw_unit(self, unit))
            return 0;
    }
    return self->units;
}

/* An epoch walks a permutation of [0, 2^bits), passing over what is not a whole row. All of it is
 * in one word, which a sampler moves on with a compare-and-swap: from the top, 6 bits for `bits`,
 * the epoch's number, and bits + 1 for the position. */
enum { BITS_AT = 58 };

typedef struct epoch {
    int bits;
    int64_t number, position;
} epoch;

/* A new buffer's word starts the first epoch. So does a damaged one, whose walk might never end. */
static epoch unpack(const tdi_draw *self, uint64_t word)
{
    int bits = (int)(word >> BITS_AT), fewest = tdi_scramble_bits(1);
    if (bits < fewest || bits > tdi_scramble_bits(self->ring->capacity))
        return (epoch){fewest, 0, 0};
    int64_t rest = (int64_t)(word & ((1ull << BITS_AT) - 1));
    return (epoch){bits, rest >> (bits + 1), rest & (((int64_t)2 << bits) - 1)};
}

static bool move_on(const tdi_draw *self, uint64_t *from, epoch to)
{
    uint64_t rest = (uint64_t)to.number << (to.bits + 1) | (uint64_t)to.position;
    return atomic_compare_exchange_strong(&self->ring->control->epoch, from,
                                          (uint64_t)to.bits << BITS_AT |
                                              (rest & ((1ull << BITS_AT) - 1)));
}

/* Fill units [first, end) from the epoch's next positions, and return where that stopped. */
static int64_t walk_on(const tdi_draw *self, epoch *at, int64_t first, int64_t end)
{
    const tdict_replay *ring = self->ring;
    uint64_t key = tdi_seed_for(~ring->settings.seed, (uint64_t)at->number);
    int64_t size = tdict_replay_size(ring), positions = (int64_t)1 << at->bits;
    while (first < end && at->position < positions) {
        int64_t tried = first;
        while (tried < end && at->position < positions) {
            int64_t slot = self->slots[tried] = tdi_scramble(key, at->bits, at->position++);
            __builtin_prefetch(&ring->stamps[TDI_MIN(slot, size)]);
            tried += slot < size;
        }
        for (int64_t i = first; i < tried; i++)
            first += take_unit(self, first, self->slots[i]);
    }
    return first;
}

static int64_t draw_from_epoch(tdi_draw *self, int64_t size)
{
    int bits = tdi_scramble_bits(size);
    for (uint64_t word = self->ring->control->epoch;; word = self->ring->control->epoch) {
        epoch at = unpack(self, word);
        bool fresh = !at.position;
        if (fresh)
            at.bits = bits;
        int64_t drawn = walk_on(self, &at, 0, self->units);
        self->epoch = at.number;
        if (drawn == self->units || (drawn && self->may_be_short)) {
            if (move_on(self, &word, at))
                return drawn;
        } else if (fresh) {
            return 0;
        } else {
            move_on(self, &word, (epoch){bits, at.number + 1, 0});
        }
    }
}

static bool draw_from_same_epoch(tdi_draw *self, int64_t unit)
{
    for (uint64_t word = self->ring->control->epoch;;) {
        epoch at = unpack(self, word);
        if (at.number != self->epoch || walk_on(self, &at, unit, unit + 1) == unit)
            return false;
        if (move_on(self, &word, at))
            return true;
    }
}

int64_t tdi_draw_all(tdi_draw *self)
{
    int64_t size = tdict_replay_size(self->ring);
    if (!size)
        return 0;
    return self->sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT ? draw_from_epoch(self, size)
                                                             : draw_independent(self, size);
}

bool tdi_draw_again(tdi_draw *self, int64_t unit)
{
    return self->sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT ? draw_from_same_epoch(self, unit)
                                                             : draw_unit(self, unit);
}
