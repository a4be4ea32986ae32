/* Large copies on several threads: the same results as on one, wherever threads are allowed. */
#include "base/compiler.h"
#include "base/quota.h"
#include "base/threads.h"
#include "support/support.h"

#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* 20 MB, which is past the sizes at which threads and streaming stores start. */
enum { ROWS = 6007, WIDTH = 701 };

static tdict *large_dict(double first, tdict_dtype dtype)
{
    tdict *td;
    OK(tdict_new(TDICT_SHAPE(ROWS), &td));
    add_ramp(td, TDICT_KEY("wide"), dtype, TDICT_SHAPE(WIDTH), first);
    add_ramp(td, TDICT_KEY("nested", "odd"), TDICT_UINT8, TDICT_SHAPE(613), first);
    add_ramp(td, TDICT_KEY("narrow"), TDICT_INT16, TDICT_NO_DIMS, first);
    return td;
}

enum {
    COPY,
    ZERO,
    FILL,
    CAST,
    SHIFT_ONTO_ITSELF,
    GATHER,
    SCATTER_WITH_REPEATS,
    STRIDED,
    BROADCAST_ROW,
    FROM_STACK,
    INTO_REPEATED_MEMBER,
    LARGE_WRITES
};

static void write_large(int which, tdict *td)
{
    AUTO tdict *src = large_dict(7, which == CAST ? TDICT_FLOAT64 : TDICT_FLOAT32);
    AUTO tdict *part = NULL;
    AUTO tdict *other = NULL;
    tdict_list *pieces = NULL;
    int64_t rows[ROWS];
    for (int64_t i = 0; i < ROWS; i++)
        rows[i] = i * i % ROWS;
    switch (which) {
    case ZERO:
        OK(tdict_zero_(td));
        break;
    case FILL:
        OK(tdict_fill_(td, TDICT_ROOT, tdict_real(3.25)));
        break;
    case SHIFT_ONTO_ITSELF:
        OK(tdict_index(td, TDICT_RANGE(0, -1), &part));
        OK(tdict_update_at_(td, part, TDICT_RANGE(1, ROWS), 0));
        break;
    case GATHER:
        OK(tdict_sub(src, TDICT_ROWS(rows, ROWS), &part));
        OK(tdict_copy_(td, part));
        break;
    case SCATTER_WITH_REPEATS:
        OK(tdict_update_at_(td, src, TDICT_ROWS(rows, ROWS), 0));
        break;
    case STRIDED:
        OK(tdict_index(src, TDICT_INDEX(tdict_term_slice(1, ROWS, 2)), &part));
        OK(tdict_update_at_(td, part, TDICT_INDEX(tdict_term_slice(0, ROWS - 1, 2)), 0));
        break;
    case BROADCAST_ROW:
        OK(tdict_index(src, TDICT_AT(5), &part));
        OK(tdict_copy_(td, part));
        break;
    case FROM_STACK:
        OK(tdict_unbind(src, 0, &pieces));
        OK(tdict_lazy_stack(tdict_list_items(pieces), ROWS, 0, &part));
        OK(tdict_copy_(td, part));
        break;
    case INTO_REPEATED_MEMBER:
        other = large_dict(11, TDICT_FLOAT32);
        OK(tdict_lazy_stack((tdict *[]){other, src}, 2, 0, &part));
        tdict_release(other);
        OK(tdict_lazy_stack((tdict *[]){td, td}, 2, 0, &other));
        OK(tdict_copy_(other, part));
        break;
    default:
        OK(tdict_copy_(td, src));
    }
    tdict_list_release(pieces);
}

/* Which row of which ramp each write leaves in `row`; false if it leaves a constant. */
static bool expected_row(int which, int64_t row, double *first, int64_t *source)
{
    *first = 7;
    *source = row;
    if (which == SHIFT_ONTO_ITSELF || (which == STRIDED && (row % 2 || row == ROWS - 1))) {
        *first = 1;
        *source -= which == SHIFT_ONTO_ITSELF && row;
    } else if (which == STRIDED || which == GATHER || which == BROADCAST_ROW) {
        *source = which == STRIDED ? row + 1 : which == GATHER ? row * row % ROWS : 5;
    } else if (which == SCATTER_WITH_REPEATS) {
        for (*source = ROWS - 1; *source >= 0 && *source * *source % ROWS != row;)
            --*source;
        *first = *source < 0 ? 1 : 7;
        *source = *source < 0 ? row : *source;
    }
    return which != ZERO && which != FILL;
}

static void assert_written(int which, const tdict *td)
{
    tdict_array wide;
    OK(tdict_peek(td, TDICT_KEY("wide"), &wide));
    for (int64_t row = 0; row < ROWS; row++) {
        double first;
        int64_t source;
        bool ramp = expected_row(which, row, &first, &source);
        for (int64_t i = 0; i < WIDTH; i++) {
            double expected = ramp ? first + (double)(source * WIDTH + i) : 3.25 * (which == FILL);
            if (((float *)wide.data)[row * WIDTH + i] != expected)
                ck_abort_msg("write %d: row %d is wrong", which, (int)row);
        }
    }
}

START_TEST(threads_and_vector_kernels_give_the_portable_result)
{
    AUTO tdict *portable = large_dict(1, TDICT_FLOAT32);
    AUTO tdict *tuned = large_dict(1, TDICT_FLOAT32);
    if (tdict_threads() < 2)
        report_skip(tcase_name(), "its threaded half, as only one CPU is allowed");
    write_large(_i, tuned);
    OK(tdict_set_threads(1));
    OK(tdict_set_isa("portable"));
    write_large(_i, portable);
    assert_written(_i, portable);
    ck_assert(dicts_equal(tuned, portable));
}
END_TEST

static int count_helpers(void)
{
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (const struct dirent *task; tasks && (task = readdir(tasks));)
        count += task->d_name[0] != '.';
    if (tasks)
        closedir(tasks);
    return count - 1;
}

static bool zero_and_fill(tdict *td, int value)
{
    tdict_array wide;
    return !tdict_zero_(td) && !tdict_fill_(td, TDICT_ROOT, tdict_int(value)) &&
           !tdict_peek(td, TDICT_KEY("wide"), &wide) && ((float *)wide.data)[0] == (float)value &&
           memcmp(wide.data, (char *)wide.data + sizeof(float),
                  (ROWS * WIDTH - 1) * sizeof(float)) == 0;
}

static atomic_bool stop;

static void *keep_copying(void *td)
{
    while (!stop)
        if (!zero_and_fill(td, 1))
            return td;
    return NULL;
}

START_TEST(a_child_forked_during_a_threaded_copy_has_threads_of_its_own)
{
    if (tdict_threads() < 2)
        SKIP("only one CPU is allowed");
    AUTO tdict *busy = large_dict(1, TDICT_FLOAT32);
    AUTO tdict *shared = large_dict(1, TDICT_FLOAT32);
    OK(tdict_share_memory_(shared, NULL));
    ck_assert_int_ge(count_helpers(), 1);
    pthread_t copier;
    ck_assert_int_eq(pthread_create(&copier, NULL, keep_copying, busy), 0);
    for (int round = 2; round < 22; round++) {
        pid_t child = fork();
        ck_assert_int_ge(child, 0);
        if (!child)
            _exit(!zero_and_fill(shared, round) || count_helpers() < 1);
        assert_child_succeeds(child);
        AUTO tdict *last = NULL;
        OK(tdict_index(shared, TDICT_AT(-1), &last));
        ASSERT_VALUES(last, TDICT_KEY("narrow"), round);
    }
    stop = true;
    void *failed;
    pthread_join(copier, &failed);
    ck_assert_ptr_null(failed);
}
END_TEST

typedef struct tally {
    int done[8];
    useconds_t pause;
} tally;

static void count_task(void *context, int64_t task)
{
    tally *self = context;
    if (self->pause)
        usleep(self->pause * (useconds_t)(1 + task % 2));
    self->done[task]++;
}

/* The pauses make the caller and the helpers go through every mix of spinning and sleeping. */
START_TEST(a_batch_ends_with_each_task_done_once)
{
    for (int batch = 0; batch < 20000; batch++) {
        int count = 2 + batch % 7;
        tally tasks = {.pause = batch % 101 ? 0 : 200};
        if (batch % 97 == 0)
            usleep(300);
        tdi_parallel_for(count, count_task, &tasks);
        for (int task = 0; task < (int)TDI_COUNT(tasks.done); task++)
            if (tasks.done[task] != (task < count))
                ck_abort_msg("batch %d did task %d %d times", batch, task, tasks.done[task]);
    }
}
END_TEST

START_TEST(no_helper_starts_beyond_the_affinity_or_the_setting)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    int before = count_helpers();
    if (_i == 0)
        ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    else if (_i == 1)
        OK(tdict_set_threads(1));
    else
        setenv("TDICT_THREADS", "1", 1);
    AUTO tdict *td = large_dict(1, TDICT_FLOAT32);
    ck_assert(zero_and_fill(td, 2));
    ck_assert_int_eq(tdict_threads(), 1);
    ck_assert_int_eq(count_helpers(), before);
    FAILS(tdict_set_threads(-1), TDICT_E_ARG, "-1 threads");
}
END_TEST

START_TEST(helpers_leave_signals_to_the_application)
{
    if (tdict_threads() < 2)
        SKIP("only one CPU is allowed");
    AUTO tdict *td = large_dict(1, TDICT_FLOAT32);
    ck_assert_int_ge(count_helpers(), 1);
    /* With the signal blocked here, a helper that took it would end the process. */
    sigset_t user;
    sigemptyset(&user);
    sigaddset(&user, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &user, NULL);
    kill(getpid(), SIGUSR1);
    ck_assert(zero_and_fill(td, 2));
    ck_assert_int_eq(sigtimedwait(&user, NULL, &(struct timespec){0}), SIGUSR1);
}
END_TEST

static void write_system_file(const char *name, const char *text)
{
    char *path = strdup(scratch_path(name));
    ck_assert_ptr_nonnull(path);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    ck_assert_ptr_nonnull(file);
    fputs(text, file);
    fclose(file);
    free(path);
}

START_TEST(the_tightest_cgroup_v2_limit_counts)
{
    ck_assert_int_eq(tdi_cgroup_cpus(scratch_path("")), INT32_MAX);
    write_system_file("proc/self/cgroup", "0::/pod/box\n");
    write_system_file("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
    ck_assert_int_eq(tdi_cgroup_cpus(scratch_path("")), INT32_MAX);
    write_system_file("sys/fs/cgroup/pod/cpu.max", "350000 100000\n");
    ck_assert_int_eq(tdi_cgroup_cpus(scratch_path("")), 3);
    write_system_file("sys/fs/cgroup/cpu.max", "50000 100000\n");
    ck_assert_int_eq(tdi_cgroup_cpus(scratch_path("")), 1);

    write_system_file("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\nSwapFree: 0 kB\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 8192000);
    write_system_file("sys/fs/cgroup/pod/memory.max", "5000\n");
    write_system_file("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000\nshmem 500\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 3500);
}
END_TEST

START_TEST(the_runnable_threads_are_read_from_the_load)
{
    ck_assert_int_eq(tdi_runnable_threads(scratch_path("")), 0);
    write_system_file("proc/loadavg", "0.59 2.33 2.84 17/130 4109\n");
    ck_assert_int_eq(tdi_runnable_threads(scratch_path("")), 17);
}
END_TEST

START_TEST(cgroup_v1_limits_count_too)
{
    write_system_file("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n3:memory:/\n");
    write_system_file("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_system_file("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    ck_assert_int_eq(tdi_cgroup_cpus(scratch_path("")), INT32_MAX);
    write_system_file("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
    ck_assert_int_eq(tdi_cgroup_cpus(scratch_path("")), 4);
    write_system_file("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    write_system_file("sys/fs/cgroup/memory/memory.stat", "total_rss 2000\ntotal_shmem 1000\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 6000);
}
END_TEST

START_TEST(swap_counts_as_far_as_cgroup_v2_allows)
{
    write_system_file("proc/self/cgroup", "0::/pod/box\n");
    write_system_file("proc/meminfo", "MemAvailable: 8000 kB\nSwapFree: 100 kB\n");
    write_system_file("sys/fs/cgroup/pod/box/memory.max", "5000\n");
    write_system_file("sys/fs/cgroup/pod/box/memory.swap.max", "max\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 5000 + 102400);
    write_system_file("sys/fs/cgroup/pod/memory.swap.max", "700\n");
    write_system_file("sys/fs/cgroup/pod/memory.swap.current", "100\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 5600);
    write_system_file("proc/sys/vm/swappiness", "0\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 5000);
    write_system_file("sys/fs/cgroup/pod/box/memory.max", "max\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 8192000 + 600);
    write_system_file("sys/fs/cgroup/pod/box/memory.swap.max", "0\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 8192000);
}
END_TEST

START_TEST(swap_counts_as_far_as_cgroup_v1_allows)
{
    write_system_file("proc/self/cgroup", "3:memory:/\n");
    write_system_file("proc/meminfo", "MemAvailable: 8000 kB\nSwapFree: 100 kB\n");
    write_system_file("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    write_system_file("sys/fs/cgroup/memory/memory.stat",
                      "total_rss 2000\ntotal_shmem 1000\ntotal_swap 400\n");
    write_system_file("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "9223372036854771712\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 6000 + 102400);
    write_system_file("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "10000\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 6600);
    write_system_file("sys/fs/cgroup/memory/memory.swappiness", "0\n");
    ck_assert_int_eq(tdi_memory_room(scratch_path("")), 6000);
}
END_TEST

START_TEST(large_transpositions_and_masks_reach_the_right_elements)
{
    enum { HEIGHT = 1031, LENGTH = 517 };
    AUTO tdict *td = NULL, *turned = NULL, *copy = NULL;
    OK(tdict_new(TDICT_SHAPE(HEIGHT, LENGTH), &td));
    add_ramp(td, TDICT_KEY("x"), TDICT_INT32, TDICT_NO_DIMS, 0);
    add_ramp(td, TDICT_KEY("pair"), TDICT_FLOAT64, TDICT_SHAPE(2), 0);
    OK(tdict_transpose(td, 0, 1, &turned));
    OK(tdict_clone(turned, NULL, &copy));
    static bool mask[LENGTH * HEIGHT];
    for (int i = 0; i < LENGTH * HEIGHT; i++)
        mask[i] = i % 7 == 0;
    const tdict_array *where = TDICT_ARRAY(mask, TDICT_BOOL, TDICT_SHAPE(LENGTH, HEIGHT));
    OK(tdict_masked_fill_(copy, where, tdict_int(-1)));
    tdict_array x, pair;
    OK(tdict_peek(copy, TDICT_KEY("x"), &x));
    OK(tdict_peek(copy, TDICT_KEY("pair"), &pair));
    for (int i = 0; i < LENGTH * HEIGHT; i++) {
        int from = i % HEIGHT * LENGTH + i / HEIGHT;
        if (((int32_t *)x.data)[i] != (mask[i] ? -1 : from) ||
            ((double *)pair.data)[2 * i + 1] != (mask[i] ? -1 : 2 * from + 1))
            ck_abort_msg("element %d is wrong", i);
    }
    OK(tdict_masked_fill_(turned, where, tdict_int(-1)));
    ck_assert(dicts_equal(turned, copy));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("threads");
    TCase *tests = add_case(suite, "threads");
    tcase_add_test(tests, a_batch_ends_with_each_task_done_once);
    tcase_add_loop_test(tests, no_helper_starts_beyond_the_affinity_or_the_setting, 0, 3);
    tcase_add_test(tests, helpers_leave_signals_to_the_application);
    tcase_add_test(tests, the_tightest_cgroup_v2_limit_counts);
    tcase_add_test(tests, cgroup_v1_limits_count_too);
    tcase_add_test(tests, the_runnable_threads_are_read_from_the_load);
    tcase_add_test(tests, swap_counts_as_far_as_cgroup_v2_allows);
    tcase_add_test(tests, swap_counts_as_far_as_cgroup_v1_allows);
    TCase *large = add_case(suite, "large");
    tcase_set_tags(large, "large");
    tcase_add_loop_test(large, threads_and_vector_kernels_give_the_portable_result, 0,
                        LARGE_WRITES);
    tcase_add_test(large, large_transpositions_and_masks_reach_the_right_elements);
    TCase *forking = add_case(suite, "fork");
    tcase_set_tags(forking, "threads-after-fork");
    tcase_add_test(forking, a_child_forked_during_a_threaded_copy_has_threads_of_its_own);
    return suite;
}
