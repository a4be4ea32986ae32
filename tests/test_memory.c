/* What dicts, views and stacks cost in memory. */
#include "support.h"

#include <malloc.h>
#include <stdio.h>
#include <sys/stat.h>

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
    struct mallinfo2 heap = mallinfo2();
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

Suite *test_suite(void)
{
    Suite *suite = suite_create("memory");
    TCase *tests = add_case(suite, "memory");
    tcase_add_test(tests, an_arena_is_its_payload_and_at_most_256_bytes_a_leaf_and_its_key);
    tcase_add_loop_test(tests, views_stacks_and_open_files_take_nothing_that_grows_with_the_data, 0,
                        2);
    return suite;
}
