/* Pinned memory, with a GPU and without. TDICT_TEST_FULL_SIZE=1 gives the cases "growing",
 * "large" and "replacing" their full size, which takes up to 16 GiB. */
#include "support/gpu.h"
#include "support/kinds.h"

#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#define CPU TDICT_CPU_DEVICE
#define MIB ((int64_t)1 << 20)

enum { WITH_GPU, WITHOUT_GPU };

/* What the first use of a driver costs is not to be counted. */
static void start(int machine)
{
    if (machine == WITH_GPU) {
        use_gpu();
        finish_gpu();
    } else {
        use_no_gpu();
    }
    ck_assert_int_eq(tdict_fast_device().type, machine == WITH_GPU ? TDICT_CUDA : TDICT_RAM);
}

static int64_t block_for(int64_t bytes)
{
    int64_t page = getpagesize(), power = page;
    while (power < bytes)
        power *= 2;
    return bytes < MIB ? power : (bytes + page - 1) / page * page;
}

/* The sum of a field of smaps, which unlike statm is exact. */
static int64_t process_bytes(const char *field)
{
    FILE *smaps = fopen("/proc/self/smaps", "re");
    ck_assert_ptr_nonnull(smaps);
    int64_t kib = 0;
    for (char line[512]; fgets(line, sizeof line, smaps);)
        if (!strncmp(line, field, strlen(field)))
            kib += strtoll(line + strlen(field), NULL, 10);
    fclose(smaps);
    return kib * 1024;
}

static float value_at(int64_t position)
{
    return (float)(int32_t)(position & 0xFFFFFF);
}

static float *new_source(int64_t count)
{
    float *source = malloc((size_t)count * sizeof *source);
    ck_assert_ptr_nonnull(source);
    for (int64_t i = 0; i < count; i++)
        source[i] = value_at(i);
    return source;
}

static void assert_slice(const tdict *td, tdict_key key, int64_t first, int64_t step, int64_t count)
{
    const float *values = tdict_data(td, key, TDICT_FLOAT32);
    ck_assert_msg(values, "%s", tdict_last_error());
    int64_t wrong = 0;
    for (int64_t i = 0; i < count; i++)
        wrong += values[i] != value_at(first + i * step);
    ck_assert_int_eq(wrong, 0);
}

static void put_leaf(tdict *td, tdict_key key, tdict_shape shape, const tdict_place *place)
{
    tdict_tensor *leaf;
    OK(tdict_tensor_new(TDICT_FLOAT32, shape, place, &leaf));
    OK(tdict_set(td, key, leaf));
    tdict_tensor_release(leaf);
}

static tdict *new_block(int64_t bytes, const tdict_place *place)
{
    tdict *td;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    put_leaf(td, A, TDICT_SHAPE(bytes / 4), place);
    return td;
}

/* Without a GPU, the limit on locked memory may be too low. */
static void assert_pinned(const tdict *td)
{
    tdict_memory_info info = memory_of(CPU);
    ck_assert_msg(tdict_is_pinned(td) || (info.refusals && !tdict_cuda_count()), "not pinned: %s",
                  info.refusal);
}

static void assert_nothing_reserved(tdict_device device)
{
    OK(tdict_memory_trim(device));
    tdict_memory_info info = memory_of(device);
    ck_assert_int_eq(info.requested, 0);
    ck_assert_int_eq(info.reserved, 0);
    ck_assert_int_eq(info.releases, info.allocations);
}

static void free_block(tdict *td)
{
    tdict_release(td);
    if (tdict_cuda_count())
        finish_gpu();
    for (int waited = 0; waited < 1000 && memory_of(CPU).pending; waited++)
        usleep(1000);
}

static tdict_key parameter(int number)
{
    static char node[16], name[16];
    static const char *const parts[] = {"level", node, name};
    snprintf(node, sizeof node, "%d", number / 9);
    snprintf(name, sizeof name, "%d", number % 9);
    return (tdict_key){COUNT(parts), parts, NULL};
}

static void grow_parameters(int nodes, int64_t height, int64_t width)
{
    int count = nodes * 9;
    int64_t elements = height * width;
    tdict *tree;
    OK(tdict_new(TDICT_NO_DIMS, &tree));
    for (int p = 0; p < count; p++)
        put_leaf(tree, parameter(p), TDICT_SHAPE(0, height, width), TDICT_IN_PINNED);
    ck_assert_int_eq(memory_of(CPU).reserved, 0);

    float *source = new_source(elements * count);
    for (int p = 0; p < count; p++) {
        tdict_array slice =
            tdict_array_of(source + p, TDICT_FLOAT32, TDICT_SHAPE(1, height, width));
        for (int d = 0; d < slice.rank; d++)
            slice.strides[d] *= count;
        OK(tdict_extend_leaf_(tree, parameter(p), &slice));
    }
    free(source);

    tdict_device fast = tdict_fast_device();
    void *stream;
    OK(tdict_stream_new(fast, &stream));
    tdict_transfer *transfer = NULL;
    for (int p = 0; p < count; p++) {
        AUTO tdict *one = NULL, *there = NULL;
        OK(tdict_select(tree, KEYS(parameter(p)), 0, &one));
        tdict_transfer_release(transfer);
        OK(tdict_clone_async(one, TDICT_ON(fast), stream, &there, &transfer));
        OK(tdict_transfer_wait(transfer, TDICT_FOREVER));
        tdict_transfer_release(transfer);
        OK(tdict_zero_(one));
        OK(tdict_copy_async_(one, there, stream, &transfer));
    }
    OK(tdict_transfer_wait(transfer, TDICT_FOREVER));
    tdict_transfer_release(transfer);
    tdict_stream_release(stream);

    for (int p = 0; p < count; p++) {
        tdict_array leaf;
        OK(tdict_peek(tree, parameter(p), &leaf));
        ck_assert(leaf.rank == 3 && leaf.shape[0] == 1 && leaf.shape[1] == height &&
                  leaf.shape[2] == width);
        assert_slice(tree, parameter(p), p, count, elements);
    }
    assert_pinned(tree);
    ck_assert_int_eq(memory_of(CPU).requested, count * elements * 4);
    ck_assert_int_eq(memory_of(CPU).live, count * block_for(elements * 4));
    ck_assert_int_eq(memory_of(fast).live, 0);
    free_block(tree);
    assert_nothing_reserved(CPU);
    assert_nothing_reserved(fast);
}

START_TEST(parameters_grow_and_go_to_the_device_and_back)
{
    start(_i);
    int64_t width = is_full_size() ? 1 << 19 : 1 << 8;
    grow_parameters(100, 4, width);
    /* One more element shows rounding, which is to pages from 1 MiB. */
    if (is_full_size())
        grow_parameters(100, 1, 4 * width + 1);
    else
        grow_parameters(1, 1, MIB / 4 + 1);
}
END_TEST

START_TEST(one_large_pin_takes_its_own_size)
{
    start(_i);
    int64_t length = is_full_size() ? 65536 : 240, count = length * 4 * 9 * 100 * 9;
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    put_leaf(td, A, TDICT_SHAPE(0, length, 4, 9, 100, 9), TDICT_IN_HEAP);
    float *source = new_source(count);
    OK(tdict_extend_leaf_(
        td, A, TDICT_ARRAY(source, TDICT_FLOAT32, TDICT_SHAPE(1, length, 4, 9, 100, 9))));
    free(source);
    ck_assert(!tdict_is_pinned(td));

    free_block(new_block(4, TDICT_IN_PINNED)); /* a driver's first pin has costs of its own */
    assert_nothing_reserved(CPU);
    int64_t before = process_bytes("Rss:");
    OK(tdict_pin_memory_(td));
    assert_pinned(td);
    assert_slice(td, A, 0, 1, count);
    ck_assert_int_eq(memory_of(CPU).reserved, is_full_size() ? 8493465600 : block_for(count * 4));
#ifdef __SANITIZE_ADDRESS__
    (void)before; /* It holds freed memory back, and finds leaks itself. */
#else
    ck_assert_int_lt(process_bytes("Rss:") - before, count * 4 * 3 / 4);
#endif

    void *address = address_of(td, A);
    OK(tdict_pin_memory_(td));
    ck_assert_ptr_eq(address_of(td, A), address);
    ck_assert_int_eq(memory_of(CPU).allocations, 2);
}
END_TEST

START_TEST(replaced_blocks_go_back_to_the_system)
{
    start(_i);
    int64_t side = is_full_size() ? 1024 : 32, latest = 0, previous = 0;
    tdict_device fast = tdict_fast_device();
    void *stream;
    OK(tdict_stream_new(fast, &stream));
    AUTO tdict *there = new_block(4096, TDICT_ON(fast));
    tdict *td;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    int64_t at_first = process_bytes("Rss:");
    for (int i = 0; i < 128; i++) {
        OK(tdict_memory_trim(CPU));
        ck_assert_int_eq(memory_of(CPU).reserved, latest);
        put_leaf(td, A, TDICT_SHAPE(side, side, 1024 + i), TDICT_IN_PINNED);
        assert_pinned(td);
        previous = latest;
        latest = block_for(side * side * (1024 + i) * 4);
        if (_i == WITH_GPU) {
            foreign_copy(address_of(there, A), address_of(td, A), 4096, stream);
            finish_gpu();
        }
    }
    tdict_stream_release(stream);
    OK(tdict_memory_trim(CPU));
    ck_assert_int_eq(memory_of(CPU).peak_reserved, is_full_size() ? 9204 * MIB : previous + latest);

    OK(tdict_fill_(td, A, tdict_int(1)));
    int64_t holding = process_bytes("Rss:");
    free_block(td);
    assert_nothing_reserved(CPU);
    int64_t at_last = process_bytes("Rss:");
    ck_assert_int_gt(holding - at_last, latest * 3 / 4);
    ck_assert_int_lt(at_last - at_first, is_full_size() ? latest / 8 : 8 * latest);
}
END_TEST

/* The copy is the library's or another's, and the block its source on the host or on the GPU. */
START_TEST(a_block_freed_during_a_copy_is_neither_reused_nor_released)
{
    start(WITH_GPU);
    void *stream;
    OK(tdict_stream_new(TDICT_CUDA_DEVICE(0), &stream));
    for (int way = 0; way < 4; way++) {
        tdict_device device = way & 1 ? TDICT_CUDA_DEVICE(0) : CPU;
        const tdict_place *place = way & 1 ? TDICT_ON(device) : TDICT_IN_PINNED;
        AUTO tdict *target =
            new_block(MIB, way & 1 ? TDICT_IN_PINNED : TDICT_ON(tdict_fast_device()));
        AUTO tdict *zeros = new_block(MIB, TDICT_ON(tdict_fast_device())), *next = NULL;
        tdict *block = new_block(MIB, place), *spare;
        OK(tdict_clone_async(zeros, place, stream, &spare, NULL));
        OK(tdict_copy_async_(target, block, stream, NULL));
        finish_gpu();
        OK(tdict_fill_(block, A, tdict_int(7)));
        OK(tdict_memory_trim(device));
        free_block(spare);
        tdict_memory_info before = memory_of(device);
        void *address = address_of(block, A);

        gate *shut = shut_gate(stream);
        if (way & 2)
            foreign_copy(address_of(target, A), address, MIB, stream);
        else
            OK(tdict_copy_async_(target, block, stream, NULL));
        tdict_release(block);
        OK(tdict_clone_async(zeros, place, stream, &next, NULL));
        ck_assert_ptr_ne(address_of(next, A), address);
        OK(tdict_memory_trim(device));
        ck_assert_int_eq(memory_of(device).pending, MIB);
        ck_assert_int_eq(memory_of(device).releases, before.releases);
        open_gate(shut);

        finish_gpu();
        OK(tdict_memory_trim(device));
        ck_assert_int_eq(memory_of(device).pending, 0);
        ck_assert_int_eq(memory_of(device).releases, before.releases + 1);
        AUTO tdict *sevens = new_block(MIB, TDICT_IN_HEAP);
        OK(tdict_fill_(sevens, A, tdict_int(7)));
        ck_assert(dicts_equal(target, sevens));
    }
    tdict_stream_release(stream);
}
END_TEST

START_TEST(an_old_driver_keeps_a_block_for_its_copy_too)
{
    if (gpu_is_real())
        SKIP("only the fake driver can be made old");
    use_old_gpu();
    void *stream;
    OK(tdict_stream_new(TDICT_CUDA_DEVICE(0), &stream));
    AUTO tdict *there = new_block(8, TDICT_ON(TDICT_CUDA_DEVICE(0)));
    tdict *block = new_block(8, TDICT_IN_PINNED);
    OK(tdict_fill_(block, A, tdict_int(7)));
    foreign_copy(address_of(there, A), address_of(block, A), 8, stream);
    tdict_release(block);
    tdict_release(new_block(8, TDICT_IN_PINNED));
    assert_nothing_reserved(CPU);
    ASSERT_VALUES(there, A, 7, 7);
    tdict_stream_release(stream);
}
END_TEST

START_TEST(blocks_are_counted_reused_and_capped)
{
    start(_i);
    free_block(new_block(0, TDICT_IN_PINNED));
    ck_assert_int_eq(memory_of(CPU).allocations, 0);

    int64_t large = block_for(MIB + 4), small = block_for(5000);
    tdict *first = new_block(MIB + 4, TDICT_IN_PINNED), *second = new_block(5000, TDICT_IN_PINNED);
    tdict_memory_info info = memory_of(CPU);
    ck_assert_int_eq(info.requested, MIB + 4 + 5000);
    ck_assert_int_eq(info.live, large + small);
    ck_assert_int_eq(info.reserved, info.live);
    ck_assert_int_eq(info.allocations, 2);

    void *address = address_of(second, A);
    OK(tdict_fill_(second, A, tdict_int(1)));
    free_block(second);
    ck_assert_int_eq(memory_of(CPU).cached, small);
    second = new_block(8000, TDICT_IN_PINNED);
    ck_assert_ptr_eq(address_of(second, A), address);
    ASSERT_ITEMS(address, float, 0, 0, 0);
    ck_assert_int_eq(memory_of(CPU).allocations, 2);

    OK(tdict_memory_set_cache_limit(CPU, large));
    free_block(second);
    free_block(first);
    info = memory_of(CPU);
    ck_assert_int_eq(info.cached, large);
    ck_assert_int_eq(info.reserved, large);
    ck_assert_int_eq(info.peak_requested, MIB + 4 + 8000);
    ck_assert_int_eq(info.peak_live, large + small);
    ck_assert_int_eq(info.peak_reserved, large + small);

    OK(tdict_memory_reset_peaks(CPU));
    ck_assert_int_eq(memory_of(CPU).peak_live, 0);
    ck_assert_int_eq(memory_of(CPU).peak_reserved, large);
    OK(tdict_memory_set_cache_limit(CPU, 0));
    ck_assert_int_eq(memory_of(CPU).reserved, 0);
    FAILS(tdict_memory_set_cache_limit(CPU, -1), TDICT_E_ARG, "negative");

    OK(tdict_memory_set_total(CPU, MIB, 1));
    REFUSED(TDICT_E_NO_MEMORY, "capacity", tdict_tensor_new, TDICT_UINT8, TDICT_SHAPE(MIB + 1),
            TDICT_IN_PINNED);
    assert_nothing_reserved(CPU);
}
END_TEST

START_TEST(a_failed_allocation_trims_and_tries_again)
{
    start(WITHOUT_GPU);
    OK(tdict_memory_set_cache_limit(CPU, 64 * MIB));
    free_block(new_block(16 * MIB, TDICT_IN_PINNED));
    ck_assert_int_eq(memory_of(CPU).cached, 16 * MIB);
    struct rlimit usual;
    ck_assert_int_eq(getrlimit(RLIMIT_AS, &usual), 0);
    struct rlimit tight = {(rlim_t)(process_bytes("Size:") + 4 * MIB), usual.rlim_max};
    ck_assert_int_eq(setrlimit(RLIMIT_AS, &tight), 0);
    tdict_tensor *tensor;
    tdict_status status =
        tdict_tensor_new(TDICT_UINT8, TDICT_SHAPE(7 * MIB), TDICT_IN_PINNED, &tensor);
    ck_assert_int_eq(setrlimit(RLIMIT_AS, &usual), 0);
    OK(status);
    ck_assert_int_eq(memory_of(CPU).reserved, 7 * MIB);
    tdict_tensor_release(tensor);
}
END_TEST

START_TEST(a_refused_lock_is_reported_and_the_memory_is_usable)
{
#ifdef __SANITIZE_ADDRESS__
    SKIP("AddressSanitizer makes mlock() do nothing");
#endif
    start(WITHOUT_GPU);
    tdict *shared = MADE(tdict_clone, dense_sample(), TDICT_IN_SHM(NULL));
    if (!geteuid() && seteuid(65534))
        SKIP("root cannot give up its right to lock memory here");
    ck_assert_int_eq(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}), 0);
    tdict *dicts[] = {dense_sample(), shared};
    for (int i = 0; i < 2; i++) {
        int64_t refusals = memory_of(CPU).refusals;
        OK(tdict_pin_memory_(dicts[i]));
        ck_assert(!tdict_is_pinned(dicts[i]));
        ASSERT_IS_SAMPLE(dicts[i]);
        OK(tdict_zero_(dicts[i]));
        tdict_memory_info info = memory_of(CPU);
        ck_assert_int_gt(info.refusals, refusals);
        ck_assert_msg(strstr(info.refusal, "ulimit -l"), "%s", info.refusal);
        ck_assert_int_eq(info.pinned_in_place, 0);
    }
}
END_TEST

START_TEST(cached_blocks_give_way_to_the_limit_on_locking)
{
#ifdef __SANITIZE_ADDRESS__
    SKIP("AddressSanitizer makes mlock() do nothing");
#endif
    start(WITHOUT_GPU);
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){4 * MIB, 4 * MIB}) ||
        (!geteuid() && seteuid(65534)))
        SKIP("the limit on locked memory cannot be set to 4 MiB here");
    for (int64_t size = 3 * MIB; size > MIB; size -= MIB) {
        tdict_tensor *block;
        OK(tdict_tensor_new(TDICT_UINT8, TDICT_SHAPE(size), TDICT_IN_PINNED, &block));
        ck_assert(tdict_tensor_is_pinned(block));
        tdict_tensor_release(block);
        ck_assert_int_eq(memory_of(CPU).cached, size);
    }
}
END_TEST

START_TEST(views_of_one_version_of_a_board_share_their_pin)
{
    start(_i);
    tdict *model = dense_sample(), *first, *second;
    tdict_board *board;
    OK(tdict_board_new(model, NULL, &board));
    OK(tdict_board_latest(board, &first, NULL));
    OK(tdict_board_latest(board, &second, NULL));
    OK(tdict_pin_memory_(first));
    int64_t pinned = memory_of(CPU).pinned_in_place;
    OK(tdict_pin_memory_(second));
    tdict_release(first);
    ck_assert(tdict_is_pinned(second) && pinned > 0);
    ck_assert_int_eq(memory_of(CPU).pinned_in_place, pinned);
    ASSERT_IS_SAMPLE(MADE(tdict_clone, second, TDICT_ON(tdict_fast_device())));
    tdict_release(second);
    tdict_board_release(board);
    ck_assert(!memory_of(CPU).pinned_in_place && !memory_of(CPU).refusals);
}
END_TEST

static bool child_uses_its_copy(tdict *td)
{
    float *values = tdict_data(td, A, TDICT_FLOAT32);
    bool ok = values && values[0] == 1 && !tdict_is_pinned(td) && !tdict_zero_(td);
    tdict_release(td);
    tdict_tensor *own = NULL;
    ok = ok && !tdict_tensor_new(TDICT_UINT8, TDICT_SHAPE(100), TDICT_IN_PINNED, &own);
    tdict_tensor_release(own);
    return ok && !tdict_memory_trim(CPU);
}

START_TEST(private_pinned_memory_stays_private_across_a_fork)
{
    start(_i);
    AUTO tdict *td = new_block(8, TDICT_IN_PINNED);
    free_block(new_block(100, TDICT_IN_PINNED));
    OK(tdict_fill_(td, A, tdict_int(1)));
    pid_t child = fork();
    if (!child)
        _exit(!child_uses_its_copy(td));
    assert_child_succeeds(child);
    ASSERT_VALUES(td, A, 1, 1);

    /* The parent's writes must land in the pages that the GPU reads, and not in copies of them. */
    OK(tdict_fill_(td, A, tdict_int(2)));
    assert_pinned(td);
    ASSERT_VALUES(MADE(tdict_clone, td, TDICT_ON(tdict_fast_device())), A, 2, 2);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pinned");
    const TTest *scenarios[] = {parameters_grow_and_go_to_the_device_and_back,
                                one_large_pin_takes_its_own_size,
                                replaced_blocks_go_back_to_the_system};
    TCase *tests = add_kinds_case(suite, "without a GPU");
    for (int i = 0; i < 3; i++) {
        tcase_add_loop_test(tests, scenarios[i], WITHOUT_GPU, WITHOUT_GPU + 1);
        TCase *scenario = add_kinds_case(suite, NAMES("growing", "large", "replacing")[i]);
        tcase_set_timeout(scenario, 600);
        tcase_add_test(scenario, scenarios[i]);
    }
    tests = add_kinds_case(suite, "blocks");
    tcase_add_test(tests, a_block_freed_during_a_copy_is_neither_reused_nor_released);
    tcase_add_test(tests, an_old_driver_keeps_a_block_for_its_copy_too);
    tcase_add_loop_test(tests, blocks_are_counted_reused_and_capped, 0, 2);
    tcase_add_test(tests, a_failed_allocation_trims_and_tries_again);
    tcase_add_test(tests, a_refused_lock_is_reported_and_the_memory_is_usable);
    tcase_add_test(tests, cached_blocks_give_way_to_the_limit_on_locking);
    tcase_add_loop_test(tests, views_of_one_version_of_a_board_share_their_pin, 0, 2);
    tcase_add_loop_test(tests, private_pinned_memory_stays_private_across_a_fork, 0, 2);
    return suite;
}
