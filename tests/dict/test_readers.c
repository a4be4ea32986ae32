/* What the headers allow several threads to do to one dict at once. Worth running under TSan. */
#include "support/files.h"

#include <pthread.h>

enum { THREADS = 4, ROUNDS = 50, LEAVES = 80 };

typedef struct job {
    tdict *td;
    int64_t row;
    pthread_barrier_t *start;
    pthread_t thread;
    bool right;
} job;

/* Takes views, reaches into nested dicts, builds a stack, and writes its own row. */
static void *use_own_row(void *argument)
{
    job *mine = argument;
    AUTO tdict *row = NULL, *nested = NULL, *stack = NULL, *copy = NULL;
    tdict_key last = TDICT_KEY("group", "leaf79");
    float value = 0;
    pthread_barrier_wait(mine->start);
    mine->right = !tdict_get_dict(mine->td, TDICT_KEY("group"), &nested) &&
                  !tdict_lazy_stack(&nested, 1, 0, &stack) &&
                  !tdict_index(mine->td, TDICT_AT(mine->row), &row) &&
                  !tdict_fill_(row, TDICT_ROOT, tdict_int(mine->row + 1)) &&
                  !tdict_clone(row, NULL, &copy) &&
                  !tdict_read(copy, last, TDICT_ARRAY(&value, TDICT_FLOAT32, TDICT_NO_DIMS)) &&
                  value == (float)(mine->row + 1);
    return NULL;
}

static void use_from_threads(tdict *td)
{
    pthread_barrier_t start;
    job jobs[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        jobs[i] = (job){.td = td, .row = i, .start = &start};
        ck_assert_int_eq(pthread_create(&jobs[i].thread, NULL, use_own_row, &jobs[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(jobs[i].thread, NULL);
        ck_assert(jobs[i].right);
    }
    pthread_barrier_destroy(&start);
    ASSERT_VALUES(td, TDICT_KEY("group", "leaf79"), 1, 2, 3, 4);
    OK(tdict_zero_(td));
}

enum { UNLOCKED, FRESH_VIEW_OF_SHARED, FRESHLY_OPENED_DIRECTORY, STARTS };

/* The last two have nested handles or mappings that are made by whichever thread comes first. */
START_TEST(threads_read_a_dict_and_write_their_own_rows_at_once)
{
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_SHAPE(THREADS), &td));
    for (int i = 0; i < LEAVES; i++) {
        char name[16];
        snprintf(name, sizeof name, "leaf%d", i);
        MUST(tdict_add(td, TDICT_KEY("group", name), TDICT_FLOAT32, TDICT_NO_DIMS));
    }
    if (_i == FRESH_VIEW_OF_SHARED)
        OK(tdict_share_memory_(td, NULL));
    if (_i == FRESHLY_OPENED_DIRECTORY)
        OK(save_as(td, scratch_path("saved"), TDICT_FORMAT_MEMMAP_DIR));
    for (int round = 0; round < ROUNDS; round++) {
        AUTO tdict *fresh = NULL;
        if (_i == FRESHLY_OPENED_DIRECTORY)
            fresh = open_as(scratch_path("saved"), TDICT_READ_WRITE);
        else if (_i == FRESH_VIEW_OF_SHARED)
            OK(tdict_index(td, TDICT_RANGE(0, THREADS), &fresh));
        use_from_threads(fresh ? fresh : td);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("readers");
    tcase_add_loop_test(add_case(suite, "readers"),
                        threads_read_a_dict_and_write_their_own_rows_at_once, 0, STARTS);
    return suite;
}
