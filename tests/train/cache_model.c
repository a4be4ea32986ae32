/* Random calls on a row cache, beside a naive model of one that scans for everything. */
#include "cache_support.h"

enum { ROWS = 600, MOST_SLOTS = 200, MOST_IDS = 400, ROW_BYTES = 3 * 4 + 8 };

typedef struct model {
    tdict_eviction eviction;
    int64_t slots, clock, rank[ROWS];
    int64_t id[MOST_SLOTS], score[MOST_SLOTS], holds[MOST_SLOTS];
    bool dirty[MOST_SLOTS];
    int64_t value[ROWS], stored[ROWS]; /* the true one, and the table's */
    tdict_cache_info info;
    unsigned seed;
    tdict_cache *cache;
} model;

static int64_t draw(model *m, int64_t below)
{
    return rand_r(&m->seed) % below;
}

/* For an id of -1, the lowest free one. */
static int64_t slot_of(const model *m, int64_t id)
{
    for (int64_t slot = 0; slot < m->slots; slot++)
        if (m->id[slot] == id)
            return slot;
    return -1;
}

static void write_back(model *m, int64_t slot)
{
    if (m->id[slot] >= 0 && m->dirty[slot]) {
        m->stored[m->id[slot]] = m->value[m->id[slot]];
        m->info.rows_out++;
    }
}

/* `wanted` may be NULL. Returns the id, or -1. */
static int64_t evict(model *m, const int64_t *wanted)
{
    int64_t best = -1;
    for (int64_t slot = 0; slot < m->slots; slot++) {
        if (m->id[slot] < 0 || m->holds[slot] || (wanted && wanted[m->id[slot]]))
            continue;
        int64_t lead =
            best < 0 || m->eviction == TDICT_EVICT_DATASET ? 0 : m->score[best] - m->score[slot];
        if (best < 0 || lead > 0 || (!lead && m->rank[m->id[slot]] > m->rank[m->id[best]]))
            best = slot;
    }
    if (best < 0)
        return -1;
    int64_t id = m->id[best];
    write_back(m, best);
    m->id[best] = -1;
    m->info.evictions++;
    return id;
}

static void bring_in(model *m, int64_t id, int64_t count)
{
    int64_t slot = slot_of(m, -1);
    m->id[slot] = id;
    m->score[slot] = m->eviction == TDICT_EVICT_LRU ? m->clock : count;
    m->dirty[slot] = false;
    m->info.rows_in++;
}

static bool prepare(model *m, const int64_t *ids, int64_t count, bool writes)
{
    int64_t wanted[ROWS] = {0}, by_rank[ROWS], distinct = 0, misses = 0, free = 0, held = 0;
    for (int64_t i = 0; i < count; i++)
        distinct += !wanted[ids[i]]++;
    for (int64_t slot = 0; slot < m->slots; slot++) {
        free += m->id[slot] < 0;
        held += m->holds[slot] && !wanted[m->id[slot]];
    }
    if (distinct + held > m->slots)
        return false;
    m->clock++;
    for (int64_t id = 0; id < ROWS; id++) {
        by_rank[m->rank[id]] = id;
        misses += wanted[id] && slot_of(m, id) < 0;
    }
    for (; free < misses; free++)
        evict(m, wanted);
    for (const int64_t *id = by_rank; id < by_rank + ROWS; id++) {
        if (!wanted[*id])
            continue;
        if (slot_of(m, *id) < 0) {
            bring_in(m, *id, 0);
            m->info.missed_lookups += wanted[*id];
        }
        int64_t slot = slot_of(m, *id);
        m->score[slot] = m->eviction == TDICT_EVICT_LRU ? m->clock : m->score[slot] + wanted[*id];
        m->dirty[slot] |= writes;
    }
    m->info.hits += distinct - misses;
    m->info.misses += misses;
    m->info.lookups += count;
    return true;
}

/* A row has its value in two leaves, which must travel together. */
#define STEPS TDICT_KEY("state", "steps")

static void put_values(tdict *td, const int64_t *rows, const int64_t *values, int64_t count)
{
    tdict_idx index = rows ? TDICT_ROWS(rows, count) : TDICT_RANGE(0, count);
    OK(tdict_set_at_(td, WEIGHT, TDICT_ARRAY(values, TDICT_INT64, TDICT_SHAPE(count, 1)), index));
    OK(tdict_set_at_(td, STEPS, TDICT_ARRAY(values, TDICT_INT64, TDICT_SHAPE(count)), index));
}

/* Row i has the value of `ids[i]`, unless that is -1. NULL stands for 0, 1, 2, ... */
static void check_values(const tdict *td, const int64_t *ids, const int64_t *values)
{
    float weight[ROWS][3] = {0};
    int64_t steps[ROWS] = {0}, rows = tdict_batch_size(td).dims[0];
    OK(tdict_read(td, WEIGHT, TDICT_ARRAY(weight, TDICT_FLOAT32, TDICT_SHAPE(rows, 3))));
    OK(tdict_read(td, STEPS, TDICT_ARRAY(steps, TDICT_INT64, TDICT_SHAPE(rows))));
    for (int64_t row = 0; row < rows; row++) {
        int64_t id = ids ? ids[row] : row;
        if (id >= 0 && (steps[row] != values[id] || weight[row][0] != (float)values[id] ||
                        weight[row][2] != (float)values[id]))
            ck_abort_msg("id %ld in row %ld has %ld and %g, not %ld", id, row, steps[row],
                         weight[row][0], values[id]);
    }
}

static void try_prepare(model *m)
{
    int64_t ids[MOST_IDS], slots[MOST_IDS], values[MOST_IDS];
    int64_t count = 1 + draw(m, 1 + draw(m, 2 * m->slots));
    bool writes = draw(m, 3);
    for (int64_t i = 0; i < count; i++)
        ids[i] = draw(m, 1 + draw(m, 1 + draw(m, ROWS))) * 7 % ROWS;
    bool fits = prepare(m, ids, count, writes);
    ck_assert_int_eq(tdict_cache_prepare(m->cache,
                                         TDICT_ARRAY(ids, TDICT_INT64, TDICT_SHAPE(count)),
                                         writes ? 0 : TDICT_NO_WRITE, slots),
                     fits ? TDICT_OK : TDICT_E_LIMIT);
    for (int64_t i = 0; fits && i < count; i++) {
        if (m->id[slots[i]] != ids[i])
            ck_abort_msg("id %ld got slot %ld, not %ld", ids[i], slots[i], slot_of(m, ids[i]));
        if (writes)
            values[i] = m->value[ids[i]] = draw(m, 1 << 20);
    }
    if (fits && writes)
        put_values(tdict_cache_slots(m->cache), slots, values, count);
}

static void try_admit(model *m)
{
    int64_t id = draw(m, ROWS), slot = -1;
    if (slot_of(m, id) < 0 && (slot_of(m, -1) >= 0 || evict(m, NULL) >= 0)) {
        m->clock++;
        bring_in(m, id, 0);
    }
    (void)tdict_cache_admit(m->cache, id, 0, &slot);
    ck_assert_int_eq(slot, slot_of(m, id));
    if (slot >= 0)
        m->dirty[slot] = true;
}

static void try_evict(model *m)
{
    int64_t id = -1;
    (void)tdict_cache_evict(m->cache, &id);
    ck_assert_int_eq(id, evict(m, NULL));
}

/* Hold about one resident in `one_in`, or let go of as many of the holds. */
static void change_holds(model *m, bool hold, int64_t one_in)
{
    int64_t slots[MOST_SLOTS], count = 0;
    for (int64_t slot = 0; slot < m->slots; slot++)
        if ((hold ? m->id[slot] >= 0 : m->holds[slot]) && !draw(m, one_in))
            m->holds[slots[count++] = slot] += hold ? 1 : -1;
    OK((hold ? tdict_cache_hold : tdict_cache_let_go)(m->cache, slots, count));
}

static void flush_and_reorder(model *m)
{
    while (info_of(m->cache).held_slots)
        change_holds(m, false, 1);
    OK(tdict_cache_flush(m->cache));
    for (int64_t slot = 0; slot < m->slots; m->id[slot++] = -1)
        write_back(m, slot);
    int64_t frequencies[ROWS] = {0}, by_rank[ROWS], rank = 0, quarters = draw(m, 5);
    bool ranks = draw(m, 3);
    for (int64_t id = 0; ranks && id < ROWS; id++)
        frequencies[id] = draw(m, 9);
    for (int64_t frequency = 8; ranks && frequency >= 0; frequency--)
        for (int64_t id = 0; id < ROWS; id++)
            if (frequencies[id] == frequency)
                m->rank[id] = rank++;
    for (int64_t id = 0; id < ROWS; id++)
        by_rank[m->rank[id]] = id;
    for (rank = 0; 4 * rank < m->slots * quarters; rank++)
        bring_in(m, by_rank[rank], frequencies[by_rank[rank]]);
    OK(tdict_cache_reorder(m->cache,
                           ranks ? TDICT_ARRAY(frequencies, TDICT_INT64, TDICT_SHAPE(ROWS)) : NULL,
                           (double)quarters / 4));
}

static void make_one_call(model *m)
{
    int64_t choice = draw(m, 100);
    if (choice < 60) {
        try_prepare(m);
    } else if (choice < 70) {
        try_admit(m);
    } else if (choice < 80) {
        try_evict(m);
    } else if (choice < 95) {
        change_holds(m, choice < 85, choice < 85 ? 4 : 2);
    } else if (choice < 98) {
        OK(tdict_cache_write_back(m->cache));
        for (int64_t slot = 0; slot < m->slots; slot++)
            write_back(m, slot);
    } else {
        flush_and_reorder(m);
    }
}

static void compare(model *m)
{
    assert_residents(m->cache, m->id, m->slots, __LINE__);
    tdict_cache_info got = info_of(m->cache), *wanted = &m->info;
    wanted->free_slots = wanted->held_slots = 0;
    for (int64_t slot = 0; slot < m->slots; slot++) {
        wanted->free_slots += m->id[slot] < 0;
        wanted->held_slots += m->holds[slot] > 0;
    }
    wanted->bytes_in = wanted->rows_in * ROW_BYTES;
    wanted->bytes_out = wanted->rows_out * ROW_BYTES;
    size_t first = offsetof(tdict_cache_info, free_slots);
    ck_assert_mem_eq((char *)&got + first, (char *)wanted + first, sizeof got - first);
    check_values(tdict_cache_slots(m->cache), m->id, m->value);
    check_values(tdict_cache_table(m->cache), NULL, m->stored);
}

static void run_model(model *m, tdict_device device, int calls)
{
    AUTO tdict *table = ramp_table(ROWS, 3);
    put_zeros(table, STEPS, TDICT_INT64, TDICT_NO_DIMS);
    for (int64_t id = 0; id < ROWS; id++)
        m->rank[id] = m->value[id] = m->stored[id] = id;
    memset(m->id, -1, sizeof m->id);
    put_values(table, NULL, m->value, ROWS);
    m->cache = cache_on(table, m->slots, m->eviction, device);
    for (int call = 0; call < calls; call++) {
        make_one_call(m);
        compare(m);
    }
    ck_assert_int_gt(m->info.evictions, 0);
    tdict_cache_release(m->cache);
    check_values(table, NULL, m->value);
}

START_TEST(random_calls_match_the_model)
{
    static const int64_t sizes[] = {1, 7, 64, MOST_SLOTS};
    tdict_device device = cache_device(_i / 3);
    for (unsigned size = 0; size < 4; size++) {
        model m = {.eviction = (tdict_eviction)(_i % 3),
                   .slots = sizes[size],
                   .seed = (unsigned)number_from_environment("TDICT_CACHE_SEED", 1) * 100 +
                           (unsigned)_i * 4 + size};
        run_model(&m, device,
                  (int)number_from_environment("TDICT_CACHE_ROUNDS", _i < 3 ? 300 : 60));
    }
}
END_TEST

void add_cache_model_cases(Suite *suite)
{
    tcase_add_loop_test(add_case(suite, "cache_model"), random_calls_match_the_model, 0,
                        3 * DEVICES);
}
