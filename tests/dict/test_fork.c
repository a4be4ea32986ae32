/* A parent and a forked child work on one dict, and talk through pipes. */
#include "support/support.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

typedef struct channel {
    int in, out;
} channel;

typedef struct message {
    char word[16];
    double microseconds;
} message;

static void say(channel to, const char *word, double microseconds)
{
    message sent = {.microseconds = microseconds};
    snprintf(sent.word, sizeof sent.word, "%s", word);
    if (write(to.out, &sent, sizeof sent) != sizeof sent)
        _exit(1);
}

static message hear(channel from)
{
    message heard = {0};
    return read(from.in, &heard, sizeof heard) == sizeof heard ? heard : (message){"hung up", 0};
}

/* The child reports through its pipe and its exit status; every assertion is the parent's. */
static pid_t start_child(bool (*body)(tdict *td, channel parent), tdict *td, channel *child)
{
    int down[2], up[2];
    ck_assert(pipe(down) == 0 && pipe(up) == 0);
    pid_t pid = fork();
    ck_assert_int_ge(pid, 0);
    close(pid ? down[0] : down[1]);
    close(pid ? up[1] : up[0]);
    if (!pid)
        _exit(!body(td, (channel){down[0], up[1]}));
    *child = (channel){up[0], down[1]};
    return pid;
}

static double await_done(channel child)
{
    message answer = hear(child);
    ck_assert_str_eq(answer.word, "done");
    return answer.microseconds;
}

static double now_us(void)
{
    return seconds_now() * 1e6;
}

static const char *const keys[] = {"a", "b", "done"};
static const char *const backing_names[] = {"shared", "memmapped"};

static void hold_in(tdict *td, int backing)
{
    OK(backing ? tdict_memmap_(td, NULL) : tdict_share_memory_(td, NULL));
    ck_assert(backing ? tdict_is_memmap(td) : tdict_is_shared(td));
}

/* a and b count up from 1, and done is all true. */
static tdict *a_b_done(int64_t rows, int64_t width)
{
    tdict *td;
    OK(tdict_new(TDICT_SHAPE(rows), &td));
    add_ramp(td, TDICT_KEY("a"), TDICT_FLOAT32, TDICT_SHAPE(2 * width), 1);
    add_ramp(td, TDICT_KEY("b"), TDICT_FLOAT32, TDICT_SHAPE(width), 1);
    add_ramp(td, TDICT_KEY("done"), TDICT_BOOL, TDICT_SHAPE(width), 1);
    return td;
}

/* The first `rows` rows of every leaf hold `value`, and the others what add_ramp() gave them. */
static void assert_rows_are(const tdict *td, int64_t rows, double value)
{
    tdict_shape batch = tdict_batch_size(td);
    for (size_t k = 0; k < 3; k++) {
        tdict_entry_info info;
        size_t count;
        OK(tdict_describe(td, TDICT_KEY(keys[k]), &info));
        double *values = read_values(td, TDICT_KEY(keys[k]), &count);
        size_t written = batch.rank ? count / (size_t)batch.dims[0] * (size_t)rows : count;
        ck_assert_uint_gt(count, 0);
        for (size_t i = 0; i < count; i++) {
            double before = info.dtype == TDICT_BOOL ? 1 : (double)i + 1;
            if (values[i] != (i < written ? value : before))
                ck_abort_msg("%s[%zu] is %g", keys[k], i, values[i]);
        }
        free(values);
    }
}

static bool zero_and_answer(tdict *row, channel parent)
{
    if (strcmp(hear(parent).word, "zero") != 0 || tdict_zero_(row))
        return false;
    say(parent, "done", 0);
    return true;
}

enum { BUILT_FROM_LEAVES, SUB_DICT, INDEX_VIEW, WAYS_TO_TAKE_A_ROW };

static tdict *take_row_0(tdict *td, int way)
{
    tdict *row;
    OK(way == SUB_DICT ? tdict_sub(td, TDICT_AT(0), &row) : tdict_index(td, TDICT_AT(0), &row));
    if (way != BUILT_FROM_LEAVES)
        return row;
    tdict *built;
    OK(tdict_new(TDICT_NO_DIMS, &built));
    for (size_t k = 0; k < 3; k++) {
        tdict_tensor *leaf;
        OK(tdict_get(row, TDICT_KEY(keys[k]), &leaf));
        OK(tdict_set(built, TDICT_KEY(keys[k]), leaf));
        tdict_tensor_release(leaf);
    }
    tdict_release(row);
    OK(tdict_share_memory_(built, NULL));
    return built;
}

START_TEST(a_child_zeroes_row_0_of_a_shared_dict)
{
    AUTO tdict *td = a_b_done(1000, 100);
    OK(tdict_share_memory_(td, NULL));
    AUTO tdict *row = take_row_0(td, _i);
    ck_assert(tdict_is_shared(row));
    channel child;
    pid_t pid = start_child(zero_and_answer, row, &child);
    assert_rows_are(td, 0, 0);
    say(child, "zero", 0);
    await_done(child);
    assert_rows_are(row, 1, 0);
    assert_rows_are(td, 1, 0);
    assert_child_succeeds(pid);
}
END_TEST

enum { NARROW_ROWS = 100 };

static bool copy_on_command(tdict *td, channel parent)
{
    tdict *rows[NARROW_ROWS], *stack;
    for (int i = 0; i < NARROW_ROWS; i++)
        if (tdict_index_copy(td, TDICT_AT(i), NULL, &rows[i]) || tdict_zero_(rows[i]))
            return false;
    if (tdict_lazy_stack(rows, NARROW_ROWS, 0, &stack))
        return false;
    say(parent, "done", 0);
    for (message command; command = hear(parent), strcmp(command.word, "stop") != 0;) {
        bool serial = strcmp(command.word, "serial") == 0;
        double start = now_us();
        if (!serial && (strcmp(command.word, "stack") != 0 || tdict_copy_(td, stack)))
            return false;
        for (int i = 0; serial && i < NARROW_ROWS; i++)
            if (tdict_update_at_(td, rows[i], TDICT_AT(i), 0))
                return false;
        say(parent, "done", now_us() - start);
    }
    return true;
}

static double time_command(tdict *td, channel child, const char *command)
{
    OK(tdict_fill_(td, TDICT_ROOT, tdict_int(1)));
    assert_rows_are(td, NARROW_ROWS, 1);
    say(child, command, 0);
    double microseconds = await_done(child);
    assert_rows_are(td, NARROW_ROWS, 0);
    return microseconds;
}

START_TEST(a_child_copies_a_lazy_stack_at_once_and_row_by_row)
{
    AUTO tdict *td = a_b_done(NARROW_ROWS, 1);
    hold_in(td, _i);
    channel child;
    pid_t pid = start_child(copy_on_command, td, &child);
    await_done(child);
    assert_rows_are(td, 0, 0);
    /* The best of several, since the first runs pay for the child's page faults. */
    double stack = 1e9, serial = 1e9;
    for (int round = 0; round < 10; round++) {
        double at_once = time_command(td, child, "stack");
        double row_by_row = time_command(td, child, "serial");
        stack = at_once < stack ? at_once : stack;
        serial = row_by_row < serial ? row_by_row : serial;
    }
    say(child, "stop", 0);
    assert_child_succeeds(pid);
    printf("%s: stack %.1f us, serial %.1f us%s\n", backing_names[_i], stack, serial,
           stack > serial ? "  WARNING: the stack was slower" : "");
    fflush(stdout);
}
END_TEST

static bool by_slice;

static bool read_then_write_ones(tdict *td, channel parent)
{
    tdict_term term = by_slice ? tdict_term_slice(0, 200, 1) : tdict_term_int(0);
    tdict *view, *sub, *copy;
    bool same = false;
    if (tdict_index(td, TDICT_INDEX(term), &view) || tdict_sub(td, TDICT_INDEX(term), &sub))
        return false;
    double start = now_us();
    if (tdict_clone(view, NULL, &copy))
        return false;
    double took = now_us() - start;
    if (tdict_equal(copy, view, &same) || !same || tdict_fill_(copy, TDICT_ROOT, tdict_int(1)))
        return false;
    say(parent, "done", took);
    hear(parent);
    start = now_us();
    if (tdict_update_(sub, copy, 0))
        return false;
    say(parent, "done", now_us() - start);
    return true;
}

START_TEST(a_child_clones_a_view_and_updates_the_sub_dict)
{
    int backing = _i & 1;
    tdict_dtype dtype = _i & 2 ? TDICT_BOOL : TDICT_FLOAT32;
    by_slice = _i & 4;
    AUTO tdict *td = NULL;
    AUTO tdict *before = NULL;
    OK(tdict_new(TDICT_SHAPE(10), &td));
    /* A bool is non-zero only as 1, so one false in each row lets the write of ones show. */
    for (size_t k = 0; k < 3; k++)
        add_ramp(td, TDICT_KEY(keys[k]), dtype, TDICT_SHAPE(3, 8, 8), 1);
    for (size_t k = 0; dtype == TDICT_BOOL && k < 3; k++) {
        tdict_array leaf;
        OK(tdict_peek(td, TDICT_KEY(keys[k]), &leaf));
        for (int64_t row = 0; row < 10; row++)
            ((bool *)leaf.data)[row * leaf.strides[0]] = false;
    }
    OK(tdict_clone(td, NULL, &before));
    hold_in(td, backing);

    channel child;
    pid_t pid = start_child(read_then_write_ones, td, &child);
    double read_time = await_done(child);
    ck_assert_msg(dicts_equal(td, before), "filling the clone changed its source");
    say(child, "write", 0);
    double write_time = await_done(child);
    assert_child_succeeds(pid);

    for (int64_t row = 0; row < 10; row++) {
        AUTO tdict *now = NULL;
        AUTO tdict *then = NULL;
        OK(tdict_index(td, TDICT_AT(row), &now));
        OK(tdict_index(before, TDICT_AT(row), &then));
        if (by_slice || row == 0)
            assert_rows_are(now, 1, 1);
        ck_assert(dicts_equal(now, then) == (!by_slice && row > 0));
    }
    printf("%s %s[%s]: read %.1f us, write %.1f us\n", backing_names[backing],
           tdict_dtype_name(dtype), by_slice ? ":200" : "0", read_time, write_time);
    fflush(stdout);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("fork");
    TCase *tests = add_case(suite, "fork");
    tcase_add_loop_test(tests, a_child_zeroes_row_0_of_a_shared_dict, 0, WAYS_TO_TAKE_A_ROW);
    tcase_add_loop_test(tests, a_child_copies_a_lazy_stack_at_once_and_row_by_row, 0, 2);
    tcase_add_loop_test(tests, a_child_clones_a_view_and_updates_the_sub_dict, 0, 8);
    return suite;
}
