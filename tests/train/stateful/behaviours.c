/* Behaviour that is the same on both tiers. Each begins with a new ledger and a capacity of 1000.
 */
#include "stateful.h"

#include <stdio.h>
#include <unistd.h>

static void every_change_of_state(void)
{
    for (tdict_state from = TDICT_STATE_FREE; from <= TDICT_STATE_COMPUTE; from++) {
        for (tdict_state to = TDICT_STATE_FREE; to <= TDICT_STATE_COMPUTE; to++) {
            tdict_stateful *one = sized(fast, 8, 0);
            ASSERT_STATE(one, TDICT_STATE_HOLD);
            OK(tdict_stateful_set_state(one, from));
            if (from == TDICT_STATE_FREE && to != TDICT_STATE_FREE)
                FAILS(tdict_stateful_set_state(one, to), TDICT_E_STATE, "no payload");
            else
                OK(tdict_stateful_set_state(one, to));
            ASSERT_STATE(one, from ? to : TDICT_STATE_FREE);
            ck_assert_int_eq(PAYLOAD(one) != NULL, from && to);
            OK(tdict_stateful_reset_payload(one, keep_tensor(ramp(CPU, TDICT_SHAPE(1), 0, 1))));
            ASSERT_STATE(one, from && to ? to : TDICT_STATE_HOLD);
            ck_assert_int_eq(memory_of(fast).requested, 0);
        }
    }
}

static void the_totals_add_up(void)
{
    for (tdict_state state = TDICT_STATE_FREE; state <= TDICT_STATE_COMPUTE; state++) {
        OK(tdict_stateful_set_state(sized(fast, 4 << state, 0), state));
        OK(tdict_stateful_set_state(sized(CPU, 400 << state, 0), state));
    }
    for (tdict_state state = TDICT_STATE_FREE; state <= TDICT_STATE_COMPUTE; state++) {
        ck_assert_int_eq(tdict_ledger_count(ledger, state), 2);
        ASSERT_BYTES(fast, state, state ? 4 << state : 0);
        ASSERT_BYTES(CPU, state, state ? 400 << state : 0);
    }
    ASSERT_BYTES(fast, TDICT_STATE_ANY, 120);
    ASSERT_BYTES(CPU, TDICT_STATE_ANY, 12000);
    for (int i = 0; i < 10; i += 3) { /* the oldest, two between and the newest */
        tdict_stateful_release(tensors[i]);
        tensors[i] = NULL;
    }
    stateful(NULL);
    ck_assert_int_eq(tdict_ledger_count(ledger, TDICT_STATE_ANY), 7);
    ASSERT_BYTES(fast, TDICT_STATE_ANY, 120 - 32);
    ASSERT_BYTES(CPU, TDICT_STATE_ANY, 12000 - 800 - 6400);
}

static void values_are_copied_in_row_major_order(void)
{
    tdict_stateful *packed = stateful(ramp(fast, TDICT_SHAPE(2, 3), 0, 0));
    tdict_stateful *turned =
        stateful(strided(ramp(fast, TDICT_SHAPE(6), 0, 0), TDICT_SHAPE(2, 3), TDICT_SHAPE(1, 2)));
    int64_t by_column[] = {1, 3, 5, 2, 4, 6};
    tdict_array crossed = {by_column, TDICT_INT64, .rank = 2, .shape = {3, 2}, .strides = {1, 3}};
    for (int i = 0; i < 2; i++) {
        tdict_stateful *one = i ? turned : packed;
        void *address = DATA(PAYLOAD(one));
        OK(tdict_stateful_copy_payload_(one, &crossed));
        ck_assert(is_ramp(PAYLOAD(one), 1, 1));
        OK(tdict_stateful_copy_payload_(one, FLOATS(TDICT_SHAPE(6), 2, 4, 6, 8, 10, 12)));
        OK(tdict_stateful_copy_payload_(one, tdict_tensor_array(PAYLOAD(one))));
        FAILS(tdict_stateful_copy_payload_(one, FLOATS(TDICT_SHAPE(1), 0)), TDICT_E_SHAPE, "count");
        ck_assert(is_ramp(PAYLOAD(one), 2, 2) && DATA(PAYLOAD(one)) == address);
    }
}

static void views_and_empty_payloads_move(void)
{
    tdict_stateful *odd =
        stateful(strided(ramp(fast, TDICT_SHAPE(8), 1, 1), TDICT_SHAPE(4), TDICT_SHAPE(2)));
    tdict_stateful *stretched =
        stateful(strided(ramp(fast, TDICT_SHAPE(1), 7, 0), TDICT_SHAPE(3), TDICT_SHAPE(0)));
    sized(fast, 0, 0);
    FAILS(tdict_stateful_copy_payload_(stretched, FLOATS(TDICT_SHAPE(3), 1, 2, 3)), TDICT_E_SHAPE,
          "share memory");
    for (int i = 0; i < tensor_count; i++) {
        OK(tdict_stateful_move_(tensors[i], CPU));
        OK(tdict_stateful_reset_payload(tensors[i], PAYLOAD(tensors[i])));
        OK(tdict_stateful_move_(tensors[i], fast));
    }
    ck_assert(is_ramp(PAYLOAD(odd), 1, 2) && is_ramp(PAYLOAD(stretched), 7, 0));
    ck_assert_int_eq(memory_of(fast).requested, 16 + 12);
}

static void a_payload_is_relayed_across_ledgers(void)
{
    tdict_stateful *giver = sized(fast, 8, 5);
    OK(tdict_stateful_move_(giver, CPU));
    OK(tdict_stateful_set_state(giver, TDICT_STATE_COMPUTE));
    void *address = DATA(PAYLOAD(giver));
    tdict_ledger *first = ledger;
    OK(tdict_ledger_new(fast, NULL, &ledger));
    tdict_stateful *taker = stateful(NULL);
    FAILS(tdict_stateful_relay(giver, giver), TDICT_E_STATE, "has a payload");
    FAILS(tdict_stateful_relay(taker, giver), TDICT_E_STATE, "FREE");
    OK(tdict_stateful_relay(giver, taker));
    ASSERT_STATE(giver, TDICT_STATE_FREE);
    ck_assert_ptr_eq(DATA(PAYLOAD(taker)), address);
    ck_assert_int_eq(tdict_ledger_bytes(first, CPU, TDICT_STATE_ANY), 0);
    ASSERT_BYTES(CPU, TDICT_STATE_HOLD, 8);
    tdict_ledger_release(first);
    OK(tdict_stateful_move_(taker, fast));
    ck_assert(is_ramp(PAYLOAD(taker), 5, 1));
}

static void a_refused_move_changes_neither_side(void)
{
    tdict_stateful *source = sized(CPU, 8, 1), *target = sized(fast, 12, 5);
    FAILS(tdict_stateful_move_into_(source, PAYLOAD(target)), TDICT_E_SHAPE, "[3]");
    FAILS(tdict_stateful_move_into_(source, PAYLOAD(source)), TDICT_E_ARG, "itself");
    FAILS(tdict_stateful_move_(source, (tdict_device){TDICT_CPU, 3}), TDICT_E_UNSUPPORTED,
          "device");
    ASSERT_STATE(source, TDICT_STATE_HOLD);
    ck_assert(is_ramp(PAYLOAD(source), 1, 1) && is_ramp(PAYLOAD(target), 5, 1));

    tdict_stateful *twin = stateful(NULL);
    FAILS(tdict_stateful_move_(twin, fast), TDICT_E_STATE, "FREE");
    FAILS(tdict_stateful_move_into_(twin, PAYLOAD(target)), TDICT_E_STATE, "FREE");
    FAILS(tdict_stateful_copy_payload_(twin, FLOATS(TDICT_SHAPE(1), 0)), TDICT_E_STATE, "FREE");
    OK(tdict_stateful_reset_payload(twin, PAYLOAD(target)));
    OK(tdict_stateful_move_into_(twin, PAYLOAD(target)));
    ck_assert(!PAYLOAD(twin) && is_ramp(PAYLOAD(target), 5, 1));
}

static void either_slow_tier_serves(void)
{
    const tdict_backing tiers[] = {0, TDICT_PINNED, TDICT_FILE};
    for (size_t i = 0; i < COUNT(tiers); i++) {
        release_ledger();
        OK(tdict_ledger_new(fast, TDICT_OPTS(tdict_ledger_opts, .slow_tier = tiers[i]), &ledger));
        tdict_stateful *one = sized(fast, 40, 3);
        OK(tdict_stateful_move_(one, CPU));
        tdict *holder = MADE(tdict_new, TDICT_NO_DIMS);
        OK(tdict_set(holder, A, PAYLOAD(one)));
        tdict_backing usual = fast.type == TDICT_CUDA ? TDICT_PINNED : TDICT_FILE;
        ck_assert_int_eq(tdict_backing_of(holder), i ? tiers[i] : usual);
        OK(tdict_delete(holder, A));
        OK(tdict_stateful_move_(one, fast));
        ck_assert(is_ramp(PAYLOAD(one), 3, 1));
    }
}

/* Sets of tensors, here and below, have a bit for each position in `tensors`. */
static unsigned on_device(void)
{
    unsigned set = 0;
    for (int i = 0; i < tensor_count; i++)
        set |= (unsigned)(tdict_tensor_usage(PAYLOAD(tensors[i])).device > 0) << i;
    return set;
}

/* Place a step that uses these, and leave them in one or another of the held states. */
static tdict_status step(unsigned used)
{
    for (int i = 0; i < tensor_count; i++)
        if (used >> i & 1)
            OK(tdict_stateful_set_state(tensors[i], TDICT_STATE_COMPUTE));
    tdict_status status = tdict_ledger_place(ledger);
    for (int i = 0; i < tensor_count; i++)
        if (used >> i & 1)
            OK(tdict_stateful_set_state(tensors[i], TDICT_STATE_HOLD + i % 3));
    return status;
}

#define ASSERT_STEP(used, then_on_device)                                                          \
    do {                                                                                           \
        OK(step(used));                                                                            \
        ck_assert_uint_eq(on_device(), then_on_device);                                            \
    } while (0)

static void allowances_are_exact(void)
{
    sized(CPU, 100, 0);
    sized(CPU, 100, 0);
    sized(CPU, 4, 0);
    sized(CPU, 700, 0);
    ASSERT_STEP(0x3, 0x3);
    FAILS(step(0x7), TDICT_E_NO_MEMORY, "needs 204 bytes");
    FAILS(step(0x8), TDICT_E_NO_MEMORY, "20% of the capacity of 1000");
    ASSERT_STEP(0x2, 0x3);
    tdict_tensor_release(ramp(fast, TDICT_SHAPE(15), 0, 0));
    OK(tdict_ledger_note_other_use(ledger, 40));
    OK(tdict_ledger_note_other_use(ledger, 10));
    OK(tdict_ledger_end_pass(ledger));

    ASSERT_STEP(0xB, 0xB);
    FAILS(step(0xD), TDICT_E_NO_MEMORY, "may have 800");
    ck_assert_uint_eq(on_device(), 0xB);
    ASSERT_STEP(0x9, 0x9);
    OK(tdict_ledger_note_other_use(ledger, 900));
    FAILS(step(0xD), TDICT_E_NO_MEMORY, "may have 800"); /* beyond the record: the worst of it */
}

static void unforeseen_use_is_made_room_for(void)
{
    sized(fast, 100, 0);
    sized(CPU, 100, 0);
    sized(CPU, 160, 0);
    tdict_tensor *other = ramp(fast, TDICT_SHAPE(844 / 4), 0, 0);
    FAILS(step(0x4), TDICT_E_NO_MEMORY, "may have 156");
    ASSERT_STEP(0x0, 0x1);
    ASSERT_STEP(0x2, 0x2);
    tdict_tensor_release(other);
}

static void what_others_refer_to_stays(void)
{
    tdict_tensor *kept = ramp(fast, TDICT_SHAPE(15), 0, 0);
    tdict_tensor *owner = ramp(fast, TDICT_SHAPE(15), 0, 0), *borrowed;
    stateful(tdict_tensor_retain(kept));
    if (fast.type == TDICT_CUDA) /* a caller's RAM would count as the CPU */
        OK(tdict_tensor_wrap(tdict_tensor_array(owner), NULL, NULL, &borrowed));
    else
        OK(tdict_tensor_view(owner, tdict_tensor_array(owner), &borrowed));
    stateful(borrowed);
    stateful(strided(ramp(fast, TDICT_SHAPE(20), 0, 0), TDICT_SHAPE(1), TDICT_SHAPE(1)));
    sized(CPU, 80, 0);
    sized(CPU, 84, 0);
    FAILS(step(0x10), TDICT_E_NO_MEMORY, "share their memory");
    ck_assert_uint_eq(on_device(), 0x07);
    ASSERT_STEP(0x08, 0x0B); /* the view of 4 bytes held 80 */
    tdict_tensor_release(kept);
    ASSERT_STEP(0x10, 0x12);
    release_ledger();
    tdict_tensor_release(owner);
}

/* Elements `first` and on of `base`, which stays the caller's. */
static tdict_tensor *slice(const tdict_tensor *base, int64_t first, int64_t count, int64_t step)
{
    tdict_array array = *tdict_tensor_array(base);
    array.data = (float *)array.data + first;
    array.shape[0] = count;
    array.strides[0] = step;
    tdict_tensor *view;
    OK(tdict_tensor_view(base, &array, &view));
    return view;
}

static void tied_payloads_move_together(void)
{
    tdict_tensor *base = ramp(CPU, TDICT_SHAPE(50), 0, 1);
    tdict_stateful *low = stateful(slice(base, 0, 20, 1)),
                   *high = stateful(slice(base, 39, 10, -2));
    stateful(slice(base, 40, 10, 1));
    stateful(slice(base, 10, 20, 1)); /* ties the first two */
    sized(CPU, 100, 0);
    FAILS(step(0x01), TDICT_E_STATE, "would not follow");
    FAILS(tdict_stateful_move_(low, fast), TDICT_E_STATE, "would not follow");
    tdict_tensor_release(base);
    ASSERT_STEP(0x02, 0x0B);
    ASSERT_BYTES(fast, TDICT_STATE_ANY, 160);
    ck_assert_int_eq(memory_of(fast).requested, 160);
    FAILS(step(0x18), TDICT_E_NO_MEMORY, "needs 260 bytes");
    ASSERT_STEP(0x10, 0x10);
    ck_assert(is_ramp(PAYLOAD(low), 0, 1) && is_ramp(PAYLOAD(high), 39, -2));
    ck_assert_ptr_eq(DATA(PAYLOAD(high)), (float *)DATA(PAYLOAD(low)) + 39);

    OK(tdict_stateful_relay(low, stateful(NULL)));
    ASSERT_STEP(0x20, 0x2A);
    ck_assert(is_ramp(PAYLOAD(tensors[5]), 0, 1) && is_ramp(PAYLOAD(tensors[2]), 40, 1));
}

static void wrapped_payloads_are_tied_only_while_they_overlap(void)
{
    static float values[] = {0, 1, 2, 3, 4, 5};
    for (int i = 0; i < 3; i++) {
        tdict_tensor *borrowed;
        OK(tdict_tensor_wrap(TDICT_ARRAY(values + 2 * i - (i > 0), TDICT_FLOAT32, TDICT_SHAPE(3)),
                             NULL, NULL, &borrowed));
        stateful(borrowed);
    }
    ASSERT_BYTES(CPU, TDICT_STATE_ANY, sizeof values);
    OK(tdict_stateful_set_state(tensors[1], TDICT_STATE_FREE));
    ASSERT_STEP(0x4, 0x4);
    ck_assert(is_ramp(PAYLOAD(tensors[2]), 3, 1));
}

static void a_shared_payload_stops_the_step(void)
{
    sized(fast, 200, 0);
    sized(CPU, 100, 0);
    tdict *shared = MADE(tdict_clone, dense_sample(), TDICT_IN_SHM(NULL));
    tdict_stateful *one = stateful(tdict_tensor_retain(TENSOR(tdict_get, shared, A)));
    FAILS(tdict_stateful_move_(one, fast), TDICT_E_STATE, "shared memory");
    FAILS(step(0x6), TDICT_E_STATE, "shared memory");
    ck_assert_uint_eq(on_device(), 0x1);
}

static void a_full_slow_tier_loses_nothing(void)
{
    release_ledger();
    OK(tdict_ledger_new(fast, TDICT_OPTS(tdict_ledger_opts, .slow_tier = TDICT_PINNED), &ledger));
    for (int i = 0; i < 3; i++)
        sized(i < 2 ? fast : CPU, i < 2 ? 100 : 200, (float)i);
    OK(tdict_memory_set_total(CPU, memory_of(CPU).requested + 150, 1));
    FAILS(step(0x4), TDICT_E_NO_MEMORY, "pinned");
    ck_assert_uint_eq(on_device(), 0x2);
    OK(tdict_memory_set_total(CPU, 0, 1));
    ASSERT_STEP(0x4, 0x4);
    for (int i = 0; i < 3; i++)
        ck_assert(is_ramp(PAYLOAD(tensors[i]), (float)i, 1));
}

enum { MODELLED = 24, STEPS = 20 };

typedef struct model {
    int64_t bytes[MODELLED], other_use[STEPS];
    unsigned record[STEPS], resident;
    int last_use[MODELLED];
} model;

static int steps_until_use(const model *naive, int tensor, int now)
{
    int from = now < STEPS ? now : STEPS - 1, ahead = 1;
    while (ahead <= STEPS && !(naive->record[(from + ahead) % STEPS] >> tensor & 1))
        ahead++;
    return ahead;
}

static void model_step(model *naive, int pass, int now, unsigned used)
{
    int64_t other_use = 0;
    for (int i = 0; i < STEPS; i++)
        if ((i == now || now >= STEPS) && naive->other_use[i] > other_use)
            other_use = naive->other_use[i];
    for (naive->resident |= used;;) {
        int64_t total = 0, best = INT64_MIN;
        unsigned victim = 0;
        for (int i = 0; i < MODELLED; i++) {
            int64_t score =
                (pass ? 10000 * steps_until_use(naive, i, now) : 0) - naive->last_use[i];
            total += naive->resident >> i & 1 ? naive->bytes[i] : 0;
            if ((naive->resident & ~used) >> i & 1 && score > best) {
                best = score;
                victim = 1u << i;
            }
        }
        if (total <= (pass ? 900 - other_use : 200))
            break;
        naive->resident &= ~victim;
    }
    for (int i = 0; i < MODELLED; i++)
        if (used >> i & 1)
            naive->last_use[i] = 100 * pass + now + 1;
}

/* The second pass repeats the first. The others stray from it, and are longer or shorter. */
static void placement_agrees_with_a_naive_model(void)
{
    const int lengths[] = {STEPS, STEPS, 2 * STEPS, STEPS / 2, STEPS};
    unsigned seed = 1;
    model naive = {0};
    for (int i = 0; i < MODELLED; i++)
        sized(CPU, naive.bytes[i] = 4 * (9 + rand_r(&seed) % 8), (float)i);
    for (int pass = 0; pass < (int)COUNT(lengths); pass++) {
        for (int now = 0; now < lengths[pass]; now++) {
            unsigned used = pass == 1 ? naive.record[now] : 0;
            for (int i = 0; pass != 1 && i < 3; i++)
                used |= 1u << rand_r(&seed) % (pass ? MODELLED : MODELLED - 3);
            model_step(&naive, pass, now, used);
            ASSERT_STEP(used, naive.resident);
            if (pass)
                continue;
            int64_t floats = rand_r(&seed) % 80, noted = rand_r(&seed) % 300;
            tdict_tensor_release(ramp(fast, TDICT_SHAPE(floats), 0, 0));
            OK(tdict_ledger_note_other_use(ledger, noted));
            naive.other_use[now] = 4 * floats + noted;
            naive.record[now] = used;
        }
        OK(tdict_ledger_end_pass(ledger));
    }
    for (int i = 0; i < MODELLED; i++)
        ck_assert(is_ramp(PAYLOAD(tensors[i]), (float)i, 1));
}

static void (*const behaviours[])(void) = {
    every_change_of_state,
    the_totals_add_up,
    values_are_copied_in_row_major_order,
    views_and_empty_payloads_move,
    a_payload_is_relayed_across_ledgers,
    a_refused_move_changes_neither_side,
    either_slow_tier_serves,
    allowances_are_exact,
    unforeseen_use_is_made_room_for,
    what_others_refer_to_stays,
    tied_payloads_move_together,
    wrapped_payloads_are_tied_only_while_they_overlap,
    a_shared_payload_stops_the_step,
    a_full_slow_tier_loses_nothing,
    placement_agrees_with_a_naive_model,
};

START_TEST(behaviour_in_ram)
{
    choose_tier(false);
    start_ledger(1000);
    behaviours[_i]();
}
END_TEST

/* All in one process, as a real driver is slow to start. */
START_TEST(behaviour_on_a_gpu)
{
    choose_tier(true);
    for (size_t i = 0; i < COUNT(behaviours); i++) {
        start_ledger(1000);
        behaviours[i]();
    }
}
END_TEST

START_TEST(a_payload_goes_from_one_gpu_to_another)
{
    choose_tier(true);
    if (tdict_cuda_count() < 2)
        SKIP("there is only one GPU");
    start_ledger(1000);
    tdict_stateful *one = sized(fast, 40, 2);
    OK(tdict_stateful_move_(one, TDICT_CUDA_DEVICE(1)));
    ASSERT_BYTES(fast, TDICT_STATE_ANY, 0);
    ASSERT_BYTES(TDICT_CUDA_DEVICE(1), TDICT_STATE_HOLD, 40);
    OK(step(0x1));
    ASSERT_BYTES(fast, TDICT_STATE_HOLD, 40);
    ck_assert(is_ramp(PAYLOAD(one), 2, 1));
}
END_TEST

/* Of files that this process has mapped, whether on a disk or not. */
static int64_t resident_file_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    ck_assert_ptr_nonnull(status);
    int64_t bytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (!strncmp(line, "RssFile:", 8) || !strncmp(line, "RssShmem:", 9))
            bytes += KIB * strtoll(strchr(line, ':') + 1, NULL, 10);
    fclose(status);
    return bytes;
}

START_TEST(a_model_six_times_the_budget_is_trained)
{
    enum { LAYERS = 30, LAYER_BYTES = 256 * KIB, CAPACITY = 5 * LAYER_BYTES, PASSES = 3 };
    choose_tier(false);
    start_ledger(CAPACITY);
    for (int i = 0; i < LAYERS; i++)
        sized(CPU, LAYER_BYTES, (float)i);
    int64_t before = resident_file_bytes();
    for (int pass = 0; pass < PASSES; pass++) {
        for (int now = 0; now < 2 * LAYERS; now++) {
            int layer = now < LAYERS ? now : 2 * LAYERS - 1 - now;
            OK(step(1u << layer));
            float *weights = DATA(PAYLOAD(tensors[layer]));
            for (int i = 0; now >= LAYERS && i < LAYER_BYTES / 4; i++)
                weights[i]++;
        }
        OK(tdict_ledger_end_pass(ledger));
        ck_assert_int_eq(memory_of(fast).peak_requested, (pass ? 4 : 1) * LAYER_BYTES);
    }
    ck_assert_int_lt(resident_file_bytes() - before, LAYERS * LAYER_BYTES / 2);
    for (int i = 0; i < LAYERS; i++)
        ck_assert(is_ramp(PAYLOAD(tensors[i]), (float)(i + PASSES), 1));
}
END_TEST

START_TEST(bad_arguments_are_named)
{
    choose_tier(false);
    REFUSED(TDICT_E_ARG, "slow side", tdict_ledger_new, CPU, NULL);
    REFUSED(TDICT_E_ARG, "slow tier", tdict_ledger_new, fast,
            TDICT_OPTS(tdict_ledger_opts, .slow_tier = TDICT_SHM));
    REFUSED(TDICT_E_UNSUPPORTED, "CUDA", tdict_ledger_new, TDICT_CUDA_DEVICE(0), NULL);
    REFUSED(TDICT_E_ARG, "NULL", tdict_stateful_new, NULL, NULL);
    start_ledger(1000);
    ck_assert_int_eq(tdict_ledger_device(ledger).type, TDICT_RAM);
    tdict_stateful *one = sized(CPU, 204, 0);
    FAILS(tdict_stateful_set_state(one, TDICT_STATE_ANY), TDICT_E_ARG, "not a state");
    FAILS(tdict_stateful_set_state(one, TDICT_STATE_COMPUTE + 1), TDICT_E_ARG, "not a state");
    FAILS(tdict_stateful_reset_payload(one, NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_stateful_copy_payload_(one, NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_stateful_relay(one, NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_stateful_move_into_(one, NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_ledger_place(NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_ledger_note_other_use(ledger, -1), TDICT_E_ARG, "-1");
    FAILS(tdict_ledger_note_other_use(ledger, 1), TDICT_E_STATE, "no step");
    OK(tdict_ledger_end_pass(ledger)); /* it had no steps, so the first is still to come */
    FAILS(step(0x1), TDICT_E_NO_MEMORY, "first pass");
}
END_TEST

void add_behaviours(TCase *in_ram, TCase *on_gpu)
{
    tcase_add_loop_test(in_ram, behaviour_in_ram, 0, COUNT(behaviours));
    tcase_add_test(in_ram, a_model_six_times_the_budget_is_trained);
    tcase_add_test(in_ram, bad_arguments_are_named);
    tcase_add_test(on_gpu, behaviour_on_a_gpu);
    tcase_add_test(on_gpu, a_payload_goes_from_one_gpu_to_another);
}
