/* Copies to and from a GPU: how many there are, what they pass through, and their order. */
#include "support/gpu.h"
#include "support/kinds.h"

#include <pthread.h>
#include <unistd.h>

#define CPU TDICT_CPU_DEVICE
#define GPU TDICT_CUDA_DEVICE(0)
#define ON_GPU TDICT_ON(GPU)

static void *streams[2];

static void start(void)
{
    use_gpu();
    for (size_t i = 0; i < COUNT(streams); i++)
        OK(tdict_stream_new(GPU, &streams[i]));
}

static void complete(tdict_transfer *transfer)
{
    OK(tdict_transfer_wait(transfer, TDICT_FOREVER));
    tdict_transfer_release(transfer);
}

/* Copy on a stream, and give what that added to the counters. */
static tdict_memory_info cost_of_copy(tdict *dst, const tdict *src)
{
    tdict_memory_info before = memory_of(GPU);
    tdict_transfer *transfer;
    OK(tdict_copy_async_(dst, src, streams[0], &transfer));
    complete(transfer);
    tdict_memory_info after = memory_of(GPU);
    return (tdict_memory_info){.copies = after.copies - before.copies,
                               .kernels = after.kernels - before.kernels,
                               .staged = after.staged - before.staged};
}

#define ASSERT_ONE_COPY(dst, src)                                                                  \
    do {                                                                                           \
        tdict_memory_info cost_ = cost_of_copy(dst, src);                                          \
        ck_assert_int_eq(cost_.copies, 1);                                                         \
        ck_assert_int_eq(cost_.kernels + cost_.staged, 0);                                         \
    } while (0)

static tdict *zeros_like(const tdict *td, const tdict_place *place)
{
    return MADE(tdict_empty_like, td, tdict_batch_size(td), place);
}

/* Batch size [7], and no leaf a multiple of 64 bytes. */
static tdict *odd_leaves(void)
{
    tdict *td = ramp_dict(TDICT_SHAPE(7), A, TDICT_SHAPE(3), 1);
    add_ramp(td, TDICT_KEY("byte"), TDICT_UINT8, TDICT_NO_DIMS, 1);
    add_ramp(td, N_B, TDICT_INT16, TDICT_SHAPE(5), 1);
    add_ramp(td, TDICT_KEY("n", "none"), TDICT_INT16, TDICT_SHAPE(0), 1);
    add_ramp(td, TDICT_KEY("last"), TDICT_FLOAT64, TDICT_SHAPE(11), 1);
    return td;
}

START_TEST(one_arena_is_one_copy)
{
    start();
    tdict *plain = odd_leaves(), *pinned = MADE(tdict_clone, plain, TDICT_IN_PINNED);
    tdict *there = zeros_like(plain, ON_GPU), *twin = zeros_like(plain, ON_GPU);
    tdict *back = zeros_like(plain, TDICT_IN_PINNED);
    ASSERT_ONE_COPY(there, pinned);
    ASSERT_ONE_COPY(twin, there);
    ASSERT_ONE_COPY(back, twin);
    ck_assert(dicts_equal(back, plain));

    int64_t before = memory_of(GPU).copies;
    tdict *made;
    OK(tdict_clone_async(pinned, ON_GPU, streams[0], &made, NULL));
    ck_assert_int_eq(memory_of(GPU).copies, before + 1);
    ck_assert(dicts_equal(keep_dict(made), plain));

    tdict_memory_info cost = cost_of_copy(there, MADE(tdict_clone, plain, TDICT_IN_HEAP));
    ck_assert_int_eq(cost.copies, 1);
    ck_assert_int_ge(cost.staged, tdict_bytes(plain));
}
END_TEST

static tdict *part_of(const tdict *td, int which)
{
    if (which == 0)
        return MADE(tdict_exclude, td, KEYS(TDICT_KEY("byte")));
    return MADE(tdict_index, td, TDICT_RANGE(which == 1 ? 0 : 1, which == 1 ? 6 : 7));
}

/* The gaps that these leave are as small as the padding that a whole arena's copy runs over. */
START_TEST(a_part_of_an_arena_leaves_its_neighbours_alone)
{
    start();
    const tdict_place *places[] = {ON_GPU, TDICT_IN_PINNED, ON_GPU, TDICT_IN_HEAP, ON_GPU, ON_GPU};
    tdict *plain = odd_leaves();
    for (size_t way = 0; way + 1 < COUNT(places); way++)
        for (int which = 0; which < 3; which++) {
            tdict *expected = zeros_like(plain, NULL), *dst = zeros_like(plain, places[way]);
            OK(tdict_copy_(part_of(expected, which), part_of(plain, which)));
            cost_of_copy(part_of(dst, which),
                         part_of(MADE(tdict_clone, plain, places[way + 1]), which));
            ck_assert_msg(dicts_equal(dst, expected), "way %zu, part %d", way, which);

            OK(tdict_fill_(dst, TDICT_ROOT, tdict_int(1)));
            OK(tdict_fill_(expected, TDICT_ROOT, tdict_int(1)));
            OK(tdict_zero_(part_of(dst, which)));
            OK(tdict_zero_(part_of(expected, which)));
            ck_assert_msg(dicts_equal(dst, expected), "way %zu, part %d", way, which);
        }
}
END_TEST

static pid_t fork_worker(tdict *shared, int64_t row, int go)
{
    tdict *own = MADE(tdict_index, shared, TDICT_AT(row));
    pid_t child = fork();
    char byte;
    if (!child)
        _exit(read(go, &byte, 1) != 1 || tdict_is_pinned(own) ||
              tdict_fill_(own, TDICT_ROOT, tdict_int(100 + row)));
    return child;
}

START_TEST(workers_write_straight_into_a_pinned_shared_dict)
{
    tdict *expected = odd_leaves(), *shared;
    OK(tdict_clone(expected, TDICT_IN_SHM(NULL), &shared));
    void *address = address_of(shared, A);
    int go[2];
    ck_assert_int_eq(pipe(go), 0);
    pid_t early = fork_worker(shared, 0, go[0]);

    start();
    OK(tdict_pin_memory_(shared));
    tdict_memory_info info = memory_of(CPU);
    ck_assert_msg(tdict_is_pinned(shared), "%s", info.refusal);
    ck_assert(tdict_is_shared(shared));
    ck_assert_ptr_eq(address_of(shared, A), address);
    ck_assert_int_ge(info.pinned_in_place, tdict_bytes(shared));
    ck_assert_int_eq(info.reserved, 0);
    OK(tdict_pin_memory_(shared));
    ck_assert_int_eq(memory_of(CPU).pinned_in_place, info.pinned_in_place);

    pid_t late = fork_worker(shared, 1, go[0]);
    ck_assert_int_eq(write(go[1], "go", 2), 2);
    assert_child_succeeds(early);
    assert_child_succeeds(late);
    for (int row = 0; row < 2; row++)
        OK(tdict_fill_(MADE(tdict_index, expected, TDICT_AT(row)), TDICT_ROOT,
                       tdict_int(100 + row)));
    tdict *there = zeros_like(expected, ON_GPU);
    ASSERT_ONE_COPY(there, shared);
    ck_assert(dicts_equal(there, expected));

    OK(tdict_zero_(shared));
    ASSERT_ONE_COPY(shared, there);
    ck_assert(dicts_equal(keep_dict(shared), expected));
}
END_TEST

START_TEST(a_pinned_segment_may_be_released_during_its_copy)
{
    start();
    tdict *plain = odd_leaves(), *there = zeros_like(plain, ON_GPU), *shared;
    OK(tdict_clone(plain, TDICT_IN_SHM(NULL), &shared));
    OK(tdict_pin_memory_(shared));
    OK(tdict_copy_async_(there, shared, streams[0], NULL));
    tdict_release(shared);
    ck_assert(dicts_equal(there, plain));
    OK(tdict_memory_trim(CPU));
    ck_assert_int_eq(memory_of(CPU).pinned_in_place, 0);
}
END_TEST

START_TEST(a_file_is_streamed_through_staging)
{
    start();
    enum { WORDS = (17 << 20) + 3 };
    tdict *model = MADE(tdict_new, TDICT_SHAPE(1));
    OK(tdict_add(model, A, TDICT_UINT32, TDICT_NO_DIMS));
    tdict *file = MADE(tdict_empty_like, model, TDICT_SHAPE(WORDS), TDICT_IN_FILE(NULL));
    uint32_t *words = tdict_data(file, A, TDICT_UINT32);
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = i;
    tdict *there;
    OK(tdict_clone_async(file, ON_GPU, streams[0], &there, NULL));
    keep_dict(there);
    ck_assert_int_ge(memory_of(GPU).staged, tdict_bytes(file));
    ck_assert_int_lt(memory_of(CPU).peak_reserved, tdict_bytes(file));

    /* Neither way is there anything to wait for on the host. */
    OK(tdict_zero_(file));
    OK(tdict_copy_async_(file, there, streams[1], NULL));
    int64_t wrong = 0;
    for (uint32_t i = 0; i < WORDS; i++)
        wrong += words[i] != i;
    ck_assert_int_eq(wrong, 0);
    ck_assert_int_ge(memory_of(GPU).staged, 2 * tdict_bytes(file));
    /* On a busy GPU the first copy's buffers are still in use when the second starts. */
    ck_assert_int_le(memory_of(CPU).peak_reserved, 128 << 20);
    OK(tdict_memory_trim(CPU));
    ck_assert_int_eq(memory_of(CPU).reserved, 0);
}
END_TEST

START_TEST(a_file_that_cannot_be_registered_is_still_copied)
{
    start();
    tdict *plain = odd_leaves();
    OK(tdict_save(plain, scratch_path("saved"), NULL));
    for (tdict_access access = TDICT_READ_ONLY; access <= TDICT_READ_WRITE; access++) {
        tdict *file =
            MADE(tdict_open, scratch_path("saved"), TDICT_OPTS(tdict_open_opts, .access = access));
        int64_t refusals = memory_of(CPU).refusals;
        OK(tdict_pin_memory_(file));
        /* A real driver's answer depends on the kernel and the file system. */
        bool refused = !tdict_is_pinned(file);
        ck_assert_int_eq(memory_of(CPU).refusals > refusals, refused);
        tdict *there = zeros_like(plain, ON_GPU);
        ck_assert_int_eq(cost_of_copy(there, file).staged > 0, refused);
        ck_assert(dicts_equal(there, plain));
    }
}
END_TEST

START_TEST(transfers_return_at_once_and_keep_their_order)
{
    start();
    tdict *plain = odd_leaves(), *pinned = MADE(tdict_clone, plain, TDICT_IN_PINNED);
    tdict *blank = zeros_like(plain, TDICT_IN_PINNED), *back = zeros_like(plain, TDICT_IN_PINNED);
    tdict *there = zeros_like(plain, ON_GPU);
    OK(tdict_copy_async_(there, blank, NULL, NULL));
    OK(tdict_copy_async_(back, there, streams[1], NULL));
    finish_gpu();

    /* A write, a read and a write again, each on another stream than the last. */
    gate *shut = shut_gate(streams[0]);
    tdict_transfer *up, *down, *wipe;
    OK(tdict_copy_async_(there, pinned, streams[0], &up));
    OK(tdict_copy_async_(back, there, streams[1], &down));
    OK(tdict_copy_async_(there, blank, NULL, &wipe));
    FAILS(tdict_transfer_wait(up, 0), TDICT_E_TIMEOUT, "cuda:0");
    FAILS(tdict_transfer_wait(down, 0.01), TDICT_E_TIMEOUT, "cuda:0");
    FAILS(tdict_transfer_wait(wipe, 0), TDICT_E_TIMEOUT, "cuda:0");
    tdict_transfer_release(up);
    open_gate(shut);
    complete(wipe);
    complete(down);
    ck_assert(dicts_equal(back, plain));
    ck_assert(dicts_equal(there, blank));
}
END_TEST

typedef struct reader {
    const tdict *from;
    tdict *into;
    void *stream;
    pthread_barrier_t *together;
} reader;

static void *read_on_own_stream(void *context)
{
    reader *self = context;
    pthread_barrier_wait(self->together);
    return tdict_copy_async_(self->into, self->from, self->stream, NULL) ? self : NULL;
}

START_TEST(a_write_waits_for_readers_on_every_thread)
{
    start();
    /* Many leaves of their own keep each thread in the call for a while. */
    tdict *plain = MADE(tdict_new, TDICT_SHAPE(2));
    for (char name[] = "A"; name[0] <= 'z'; name[0]++)
        add_ramp(plain, TDICT_KEY(name), TDICT_INT32, TDICT_SHAPE(3), 1);
    tdict *source = MADE(tdict_clone, plain, TDICT_IN_PINNED), *there = zeros_like(plain, ON_GPU);
    tdict *blank = zeros_like(plain, TDICT_IN_PINNED), *row = MADE(tdict_index, there, TDICT_AT(1));
    tdict *wanted = MADE(tdict_index, plain, TDICT_AT(1));
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, 2);
    reader readers[] = {{row, zeros_like(row, TDICT_IN_PINNED), streams[0], &together},
                        {row, zeros_like(row, TDICT_IN_PINNED), streams[1], &together}};
    for (int round = 0; round < 200; round++) {
        pthread_t other;
        void *failed;
        tdict_transfer *wipe;
        OK(tdict_copy_(there, source));
        ck_assert_int_eq(pthread_create(&other, NULL, read_on_own_stream, &readers[1]), 0);
        ck_assert_ptr_null(read_on_own_stream(&readers[0]));
        ck_assert(!pthread_join(other, &failed) && !failed);
        OK(tdict_copy_async_(there, blank, NULL, &wipe));
        complete(wipe);
        finish_gpu();
        ck_assert(dicts_equal(readers[0].into, wanted) && dicts_equal(readers[1].into, wanted));
    }
}
END_TEST

START_TEST(memory_that_is_wrapped_twice_keeps_its_order)
{
    start();
    tdict *source =
        MADE(tdict_clone, ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 7), TDICT_IN_PINNED);
    tdict *back = zeros_like(source, TDICT_IN_PINNED), *wrapped[2];
    tdict_array theirs = tdict_array_of(foreign_alloc(256), TDICT_FLOAT32, TDICT_SHAPE(2));
    theirs.device = GPU;
    for (int i = 0; i < 2; i++) {
        wrapped[i] = MADE(tdict_new, TDICT_SHAPE(2));
        OK(tdict_set(wrapped[i], A, TENSOR(tdict_tensor_wrap, &theirs, NULL, NULL)));
    }
    tdict_transfer *down;
    OK(tdict_copy_async_(wrapped[0], source, streams[0], NULL));
    OK(tdict_copy_async_(back, wrapped[1], streams[1], &down));
    complete(down);
    ASSERT_VALUES(back, A, 7, 8);

    tdict_tensor *too_long;
    theirs.shape[0] = (int64_t)1 << 40;
    FAILS(tdict_tensor_wrap(&theirs, NULL, NULL, &too_long), TDICT_E_ARG, "not memory there");
}
END_TEST

static void *open_soon(void *shut)
{
    usleep(50000);
    open_gate(shut);
    return NULL;
}

START_TEST(running_ahead_of_the_gpu_stays_within_the_capacity)
{
    enum { MIB = 1 << 20 };
    start();
    tdict *plain = ramp_dict(TDICT_SHAPE(MIB / 4), A, TDICT_NO_DIMS, 0);
    tdict *pinned = MADE(tdict_clone, plain, TDICT_IN_PINNED);
    OK(tdict_memory_set_total(GPU, 3 * MIB, 1));
    OK(tdict_memory_set_cache_limit(GPU, 100 * MIB));
    pthread_t opener;
    ck_assert_int_eq(pthread_create(&opener, NULL, open_soon, shut_gate(streams[0])), 0);
    for (int i = 0; i < 20; i++) {
        AUTO tdict *there = NULL;
        OK(tdict_clone_async(pinned, ON_GPU, streams[0], &there, NULL));
    }
    pthread_join(opener, NULL);
    ck_assert_int_le(memory_of(GPU).peak_reserved, 3 * MIB);
}
END_TEST

START_TEST(another_library_can_wait_on_its_own_stream)
{
    start();
    tdict *pinned = MADE(tdict_clone, dense_sample(), TDICT_IN_PINNED);
    for (int by_tensor = 0; by_tensor < 2; by_tensor++) {
        tdict *there = zeros_like(pinned, ON_GPU), *back = zeros_like(pinned, TDICT_IN_PINNED);
        gate *shut = shut_gate(streams[0]);
        tdict_transfer *up;
        OK(tdict_copy_async_(there, pinned, streams[0], &up));
        if (by_tensor)
            OK(tdict_tensor_ready_on(TENSOR(tdict_get, there, A), streams[1]));
        else
            OK(tdict_transfer_precede(up, streams[1]));
        tdict_transfer_release(up);
        foreign_copy(address_of(back, A), address_of(there, A), 6 * sizeof(float), streams[1]);
        usleep(2000); /* time for a real GPU to go ahead, if it wrongly may */
        open_gate(shut);
        finish_stream(streams[1]);
        ASSERT_VALUES(back, A, 0, 1, 2, 3, 4, 5);
    }

    /* A plain call comes after whatever anyone has queued. */
    tdict *there = zeros_like(pinned, ON_GPU);
    foreign_copy(address_of(there, A), address_of(pinned, A), 6 * sizeof(float), streams[1]);
    ASSERT_VALUES(there, A, 0, 1, 2, 3, 4, 5);
}
END_TEST

START_TEST(a_gather_on_a_stream_needs_its_indices_no_longer_than_the_call)
{
    start();
    tdict *there = MADE(tdict_clone, ramp_dict(TDICT_SHAPE(5), A, TDICT_NO_DIMS, 0), ON_GPU);
    tdict *back = MADE(tdict_empty_like, there, TDICT_SHAPE(2, 3), TDICT_IN_PINNED);
    for (int64_t row = 0; row < 2; row++) {
        AUTO tdict *picked = NULL;
        OK(tdict_sub(there, TDICT_INDEX(LIST(4 - row, row, 2)), &picked));
        OK(tdict_copy_async_(MADE(tdict_index, back, TDICT_AT(row)), picked, streams[0], NULL));
    }
    finish_stream(streams[0]);
    ASSERT_VALUES(back, A, 4, 0, 2, 3, 1, 2);
}
END_TEST

static void *go_back_and_forth(void *plain)
{
    void *stream;
    bool ok = !tdict_stream_new(GPU, &stream);
    for (int i = 0; ok && i < 50; i++) {
        AUTO tdict *there = NULL, *back = NULL;
        tdict_transfer *transfer = NULL;
        ok = !tdict_clone_async(plain, ON_GPU, stream, &there, NULL) &&
             !tdict_clone_async(there, TDICT_IN_PINNED, stream, &back, &transfer) &&
             !tdict_transfer_wait(transfer, TDICT_FOREVER) && !tdict_equal(back, plain, &ok) && ok;
        tdict_transfer_release(transfer);
    }
    tdict_stream_release(stream);
    return ok ? plain : NULL;
}

START_TEST(threads_share_the_gpu_and_its_caches)
{
    use_gpu();
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) {
        tdict *own = ramp_dict(TDICT_SHAPE(100), A, TDICT_NO_DIMS, (double)i);
        ck_assert_int_eq(pthread_create(&threads[i], NULL, go_back_and_forth, own), 0);
    }
    for (size_t i = 0; i < COUNT(threads); i++) {
        void *succeeded;
        ck_assert_int_eq(pthread_join(threads[i], &succeeded), 0);
        ck_assert_ptr_nonnull(succeeded);
    }
    ck_assert_int_eq(memory_of(GPU).live + memory_of(CPU).live, 0);
}
END_TEST

START_TEST(without_a_gpu_a_transfer_is_complete_at_once)
{
    use_no_gpu();
    void *stream = &stream;
    OK(tdict_stream_new(tdict_fast_device(), &stream));
    ck_assert_ptr_null(stream);
    tdict *there;
    tdict_transfer *transfer;
    OK(tdict_clone_async(dense_sample(), TDICT_ON(tdict_fast_device()), stream, &there, &transfer));
    ASSERT_IS_SAMPLE(keep_dict(there));
    OK(tdict_transfer_wait(transfer, 0));
    OK(tdict_transfer_precede(transfer, stream));
    OK(tdict_tensor_ready_on(TENSOR(tdict_get, there, A), stream));
    tdict_transfer_release(transfer);

    FAILS(tdict_copy_async_(there, odd_leaves(), NULL, &transfer), TDICT_E_SHAPE, "[7, 3]");
    ck_assert_ptr_null(transfer);
    FAILS(tdict_transfer_wait(NULL, 0), TDICT_E_ARG, "transfer");
    tdict_transfer_release(NULL);
    tdict_stream_release(NULL);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("transfer");
    TCase *tests = add_kinds_case(suite, "copies");
    tcase_add_test(tests, one_arena_is_one_copy);
    tcase_add_test(tests, a_part_of_an_arena_leaves_its_neighbours_alone);
    tcase_add_test(tests, workers_write_straight_into_a_pinned_shared_dict);
    tcase_add_test(tests, a_pinned_segment_may_be_released_during_its_copy);
    tcase_add_test(tests, a_file_is_streamed_through_staging);
    tcase_add_test(tests, a_file_that_cannot_be_registered_is_still_copied);
    tests = add_kinds_case(suite, "order");
    tcase_add_test(tests, transfers_return_at_once_and_keep_their_order);
    tcase_add_test(tests, a_write_waits_for_readers_on_every_thread);
    tcase_add_test(tests, memory_that_is_wrapped_twice_keeps_its_order);
    tcase_add_test(tests, running_ahead_of_the_gpu_stays_within_the_capacity);
    tcase_add_test(tests, another_library_can_wait_on_its_own_stream);
    tcase_add_test(tests, a_gather_on_a_stream_needs_its_indices_no_longer_than_the_call);
    tcase_add_test(tests, threads_share_the_gpu_and_its_caches);
    tcase_add_test(tests, without_a_gpu_a_transfer_is_complete_at_once);
    return suite;
}
