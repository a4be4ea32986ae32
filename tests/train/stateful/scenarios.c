/* The acceptance scenarios, which several processes go through side by side. */
#include "stateful.h"

#include <sys/socket.h>
#include <unistd.h>

static int to_parent;

static void barrier(void)
{
    char token = 0;
    ck_assert(write(to_parent, &token, 1) == 1 && read(to_parent, &token, 1) == 1);
}

static void s1_capacity(int rank)
{
    int64_t whole = memory_of(fast).capacity;
    for (int round = 0; round < 2; round++) {
        OK(tdict_memory_set_fraction(fast, 0.5));
        ck_assert_int_eq(memory_of(fast).capacity, whole / 2);
    }
    int64_t count = whole / 2 / 4 + 1;
    tdict_stateful *large =
        stateful(strided(ramp(CPU, TDICT_SHAPE(1), 0, 0), TDICT_SHAPE(count), TDICT_SHAPE(0)));
    FAILS(tdict_stateful_move_(large, fast), TDICT_E_NO_MEMORY, "capacity");
    ASSERT_BYTES(fast, TDICT_STATE_ANY, 0);
    ASSERT_BYTES(CPU, TDICT_STATE_HOLD, 4 * count);
    ck_assert_int_eq(memory_of(fast).requested, 0);

    /* Each fills a share of its own to the brim, while the others hold theirs. */
    start_ledger(8 * KIB);
    OK(tdict_memory_set_fraction(fast, (rank + 1) / 8.0));
    barrier();
    sized(fast, (rank + 1) * KIB, 0);
    barrier();
    FAILS(tdict_stateful_move_(sized(CPU, 4, 0), fast), TDICT_E_NO_MEMORY, "capacity");
    ASSERT_BYTES(fast, TDICT_STATE_ANY, (rank + 1) * KIB);
    ck_assert_int_eq(memory_of(fast).capacity, (rank + 1) * KIB);
}

static void s2_inline_move(int rank)
{
    tdict_stateful *one = stateful(ramp(CPU, TDICT_SHAPE(2, 3), (float)rank, 1));
    tdict_tensor *plain = keep_tensor(ramp(CPU, TDICT_SHAPE(2, 3), (float)rank, 2));
    OK(tdict_stateful_set_state(one, TDICT_STATE_HOLD_AFTER_FWD));
    ASSERT_USAGE(PAYLOAD(one), 0, 24);
    ASSERT_USAGE(plain, 0, 24);
    OK(tdict_stateful_move_(one, fast));
    OK(tdict_tensor_move_(plain, fast));
    barrier();
    ASSERT_USAGE(PAYLOAD(one), 24, 0);
    ASSERT_USAGE(plain, 24, 0);
    ASSERT_STATE(one, TDICT_STATE_HOLD_AFTER_FWD);
    ASSERT_BYTES(fast, TDICT_STATE_HOLD_AFTER_FWD, 24);
    ck_assert(is_ramp(PAYLOAD(one), (float)rank, 1) && is_ramp(plain, (float)rank, 2));
}

static void s3_move(int rank)
{
    (void)rank;
    tdict_stateful *source = stateful(ramp(CPU, TDICT_SHAPE(2, 3), 1, 0));
    tdict_tensor *plain = keep_tensor(ramp(CPU, TDICT_SHAPE(2, 3), 1, 0));
    const tdict_tensor *targets[] = {PAYLOAD(stateful(ramp(fast, TDICT_SHAPE(2, 3), 0, 0))),
                                     keep_tensor(ramp(fast, TDICT_SHAPE(2, 3), 0, 0))};
    void *addresses[] = {DATA(targets[0]), DATA(targets[1])};
    OK(tdict_stateful_move_into_(source, targets[0]));
    OK(tdict_tensor_move_into_(plain, targets[1]));
    barrier();
    for (int i = 0; i < 2; i++) {
        ck_assert(is_ramp(targets[i], 1, 0) && DATA(targets[i]) == addresses[i]);
        ASSERT_USAGE(targets[i], 24, 0);
    }
    ASSERT_STATE(source, TDICT_STATE_FREE);
    ASSERT_USAGE(PAYLOAD(source), 0, 0);
    ASSERT_USAGE(plain, 0, 0);
    ck_assert_int_eq(tdict_tensor_array(plain)->dtype, TDICT_FLOAT32);
    ASSERT_BYTES(CPU, TDICT_STATE_ANY, 0);
}

static void s4_usage(int rank)
{
    (void)rank;
    for (int64_t side = 2; side <= 4; side += 2) {
        tdict_shape shape = TDICT_SHAPE(side, side);
        tdict_tensor *pageable = keep_tensor(ramp(CPU, shape, 0, 1));
        tdict_tensor *plain = keep_tensor(ramp(fast, shape, 0, 1));
        tdict_stateful *host = stateful(ramp(CPU, shape, 0, 1));
        tdict_stateful *device = stateful(ramp(fast, shape, 0, 1));
        ASSERT_USAGE(pageable, 0, 4 * side * side);
        ASSERT_USAGE(plain, 4 * side * side, 0);
        ASSERT_USAGE(PAYLOAD(host), 0, 4 * side * side);
        ASSERT_USAGE(PAYLOAD(device), 4 * side * side, 0);
    }
    barrier();
    ASSERT_BYTES(CPU, TDICT_STATE_ANY, 16 + 64);
    ASSERT_BYTES(fast, TDICT_STATE_ANY, 16 + 64);
}

static void s5_move_to_cpu(int rank)
{
    tdict_stateful *one = stateful(ramp(fast, TDICT_SHAPE(2, 2), (float)rank, 1));
    tdict_tensor *plain = keep_tensor(ramp(fast, TDICT_SHAPE(4, 4), (float)rank, 2));
    OK(tdict_stateful_move_(one, CPU));
    OK(tdict_tensor_move_(plain, CPU));
    void *addresses[] = {DATA(PAYLOAD(one)), DATA(plain)};
    int64_t copies = memory_of(fast).copies;
    barrier();
    OK(tdict_stateful_move_(one, CPU));
    OK(tdict_tensor_move_(plain, CPU));
    ck_assert(DATA(PAYLOAD(one)) == addresses[0] && DATA(plain) == addresses[1]);
    ck_assert_int_eq(memory_of(fast).copies, copies);
    ASSERT_USAGE(PAYLOAD(one), 0, 16);
    ASSERT_USAGE(plain, 0, 64);
    ck_assert(is_ramp(PAYLOAD(one), (float)rank, 1) && is_ramp(plain, (float)rank, 2));
}

static void s6_clone(int rank)
{
    const tdict_tensor *sources[] = {
        PAYLOAD(stateful(ramp(fast, TDICT_SHAPE(2, 2), (float)rank, 1))),
        keep_tensor(ramp(fast, TDICT_SHAPE(4, 4), (float)rank, 1))};
    for (int i = 0; i < 2; i++) {
        tdict_tensor *clone = TENSOR(tdict_tensor_clone, sources[i], TDICT_ON(fast));
        ASSERT_USAGE(clone, i ? 64 : 16, 0);
        ck_assert(is_ramp(clone, (float)rank, 1) && DATA(clone) != DATA(sources[i]));
        tdict *holder = MADE(tdict_new, TDICT_NO_DIMS);
        OK(tdict_set(holder, A, clone));
        OK(tdict_fill_(holder, A, tdict_int(-1)));
        barrier();
        ck_assert(is_ramp(clone, -1, 0) && is_ramp(sources[i], (float)rank, 1));
    }
}

static void run_scenarios(int rank, bool gpu)
{
    void (*const scenarios[])(int) = {s1_capacity, s2_inline_move, s3_move,
                                      s4_usage,    s5_move_to_cpu, s6_clone};
    choose_tier(gpu);
    for (size_t i = 0; i < COUNT(scenarios); i++) {
        start_ledger(i ? 8 * KIB : 0);
        scenarios[i](rank);
        ck_assert_int_eq(memory_of(fast).capacity, (rank + 1) * KIB);
    }
}

/* No process passes a barrier until all have reached it, so they cannot simply run one after
 * another. */
static void run_in_processes(int count, bool gpu)
{
    enum { MAX_PROCESSES = 5, BARRIERS = 8 };
    int to_child[MAX_PROCESSES], passed = 0;
    pid_t children[MAX_PROCESSES];
    for (int rank = 0; rank < count; rank++) {
        int ends[2];
        ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
        to_child[rank] = ends[0];
        to_parent = ends[1];
        children[rank] = fork();
        ck_assert_int_ge(children[rank], 0);
        if (!children[rank]) {
            for (int other = 0; other <= rank; other++)
                close(to_child[other]);
            run_scenarios(rank, gpu);
            _exit(0);
        }
        close(to_parent);
    }
    for (char token; passed < BARRIERS; passed++) {
        for (int rank = 0; rank < count; rank++)
            if (read(to_child[rank], &token, 1) != 1)
                assert_child_succeeds(children[rank]);
        for (int rank = 0; rank < count; rank++)
            ck_assert_int_eq(write(to_child[rank], "", 1), 1);
    }
    for (int rank = 0; rank < count; rank++) {
        close(to_child[rank]);
        assert_child_succeeds(children[rank]);
    }
}

START_TEST(s1_to_s6_in_ram)
{
    run_in_processes(_i, false);
}
END_TEST

START_TEST(s1_to_s6_on_a_gpu)
{
    use_gpu();
    run_in_processes(_i, true);
}
END_TEST

void add_scenarios(TCase *in_ram, TCase *on_gpu)
{
    tcase_add_loop_test(in_ram, s1_to_s6_in_ram, 4, 6);
    tcase_add_loop_test(on_gpu, s1_to_s6_on_a_gpu, 4, 6);
}
