/* What dicts, views and stacks cost in memory. */
#include "support/support.h"

#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LEAVES = 900, OVERHEAD_PER_LEAF = 256 };

START_TEST(an_arena_is_its_payload_and_at_most_256_bytes_a_leaf_and_its_key)
{
    /* The worst case: the most dims, and a payload of one byte to pad. */
    tdict_shape features = TDICT_SHAPE(1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1);
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    size_t allowed = 0;
    for (int i = 0; i < LEAVES; i++) {
        char key[16];
        allowed += 1 + OVERHEAD_PER_LEAF + (size_t)snprintf(key, sizeof key, "layer.%d", i);
        OK(tdict_add(td, TDICT_KEY(key), TDICT_UINT8, features));
    }
    OK(tdict_share_memory_(td, NULL));
    int fd;
    struct stat segment;
    OK(tdict_fd(td, &fd));
    ck_assert_int_eq(fstat(fd, &segment), 0);
    ck_assert_uint_le((size_t)segment.st_size, allowed);
}
END_TEST

static size_t heap_in_use(void)
{
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
#else
    struct mallinfo heap = mallinfo();
#endif
    return heap.uordblks + heap.hblkhd;
}

/* What it takes to open a file of this many rows, and to hold views and a stack of it. */
static size_t cost_of_views(int64_t rows, int leaves, bool only_a_row)
{
    AUTO tdict *row = NULL;
    AUTO tdict *made = NULL;
    OK(tdict_new(TDICT_NO_DIMS, &row));
    for (int i = 0; i < leaves; i++) {
        char group[16], name[16];
        snprintf(group, sizeof group, "%d", i / 9);
        snprintf(name, sizeof name, "%d", i);
        OK(tdict_add(row, TDICT_KEY(group, name), TDICT_FLOAT32, TDICT_SHAPE(64)));
    }
    const char *path = scratch_path("rows.tdict");
    OK(tdict_empty_like(row, TDICT_SHAPE(rows),
                        TDICT_OPTS(tdict_place, .backing = TDICT_FILE, .name = path,
                                   .flags = TDICT_SPARSE | TDICT_REPLACE),
                        &made));

    enum { HELD = 1000 }; /* enough that malloc's own caches do not show */
    tdict *views[HELD];
    AUTO tdict *opened = NULL;
    AUTO tdict *stack = NULL;
    size_t before = heap_in_use();
    if (!only_a_row)
        OK(tdict_open(path, NULL, &opened));
    for (int i = 0; i < HELD; i++)
        OK(opened ? tdict_sub(opened, TDICT_RANGE(1, rows), &views[i])
                  : tdict_index(made, TDICT_AT(0), &views[i]));
    if (opened)
        OK(tdict_lazy_stack(views, HELD, 0, &stack));
    size_t cost = heap_in_use() - before;
    for (int i = 0; i < HELD; i++)
        tdict_release(views[i]);
    return cost;
}

START_TEST(views_stacks_and_open_files_take_nothing_that_grows_with_the_data)
{
    size_t small = cost_of_views(10, 3, _i);
    if (!small)
        SKIP("this malloc keeps no statistics");
    size_t large = _i ? cost_of_views(10, LEAVES, true) : cost_of_views(10000000, 3, false);
    ck_assert_uint_le(large, small + small / 50);
}
END_TEST

enum { LARGE = 40 << 20 };

static uint8_t *bytes_of(tdict *td)
{
    return tdict_data(td, TDICT_KEY("a"), TDICT_UINT8);
}

static bool is_mapped(uint8_t *address)
{
    return msync(address - (uintptr_t)address % (uintptr_t)getpagesize(), 1, MS_ASYNC) == 0;
}

static tdict *large_sevens(void)
{
    tdict *td;
    OK(tdict_new(TDICT_SHAPE(LARGE), &td));
    OK(tdict_add(td, TDICT_KEY("a"), TDICT_UINT8, TDICT_NO_DIMS));
    OK(tdict_fill_(td, TDICT_ROOT, tdict_int(7)));
    return td;
}

/* Returns where the middle of the clone was. */
static uint8_t *clone_and_drop(const tdict *td)
{
    AUTO tdict *clone = NULL;
    OK(tdict_clone(td, NULL, &clone));
    return bytes_of(clone) + LARGE / 2;
}

START_TEST(a_large_block_is_kept_only_in_a_loop_and_until_a_trim)
{
    AUTO tdict *td = large_sevens();
    ck_assert(!is_mapped(clone_and_drop(td)));
    uint8_t *kept = clone_and_drop(td);
    ck_assert(is_mapped(kept));
    ck_assert_ptr_eq(clone_and_drop(td), kept);
    OK(tdict_memory_trim(TDICT_CPU_DEVICE));
    ck_assert(!is_mapped(kept));
}
END_TEST

START_TEST(a_reused_block_reaches_a_child_and_never_passes_for_zeros)
{
    AUTO tdict *td = large_sevens();
    AUTO tdict *zeros = NULL;
    tdict *reused;
    clone_and_drop(td);
    uint8_t *kept = clone_and_drop(td);
    OK(tdict_clone(td, NULL, &reused));
    ck_assert_ptr_eq(bytes_of(reused) + LARGE / 2, kept);
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(memcmp(bytes_of(reused), bytes_of(td), LARGE) != 0);
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    tdict_release(reused);
    OK(tdict_empty_like(td, TDICT_SHAPE(LARGE), NULL, &zeros));
    ck_assert_ptr_null(memchr(bytes_of(zeros), 7, LARGE));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("memory");
    TCase *tests = add_case(suite, "memory");
    tcase_add_test(tests, an_arena_is_its_payload_and_at_most_256_bytes_a_leaf_and_its_key);
    tcase_add_loop_test(tests, views_stacks_and_open_files_take_nothing_that_grows_with_the_data, 0,
                        2);
    tcase_add_test(tests, a_large_block_is_kept_only_in_a_loop_and_until_a_trim);
    tcase_add_test(tests, a_reused_block_reaches_a_child_and_never_passes_for_zeros);
    return suite;
}
