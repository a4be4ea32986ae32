/* What the test programs share. Each defines test_suite(); support.c has main(). */
#ifndef TESTS_SUPPORT_SUPPORT_H
#define TESTS_SUPPORT_SUPPORT_H

#include <check.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <tdict/tdict.h>

/* NOLINTNEXTLINE(bugprone-sizeof-expression): it mistakes arrays of handles for pointers */
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

Suite *test_suite(void);

/* A test case with a generous timeout, and an empty scratch directory for each test. */
TCase *add_case(Suite *suite, const char *name);

#define OK(call) ck_assert_msg((call) == TDICT_OK, "%s: %s", #call, tdict_last_error())

/* The call fails with `status`, and its message contains `words`. */
#define FAILS(call, status, words)                                                                 \
    do {                                                                                           \
        tdict_status got_ = (call);                                                                \
        ck_assert_msg(got_ == (status), "%s gave %s: %s", #call, tdict_status_name(got_),          \
                      tdict_last_error());                                                         \
        ck_assert_msg(strstr(tdict_last_error(), words), "no \"%s\" in: %s", words,                \
                      tdict_last_error());                                                         \
    } while (0)

/* End a test that cannot run here, saying why. */
#define SKIP(why)                                                                                  \
    do {                                                                                           \
        report_skip(tcase_name(), why);                                                            \
        return;                                                                                    \
    } while (0)
void report_skip(const char *test, const char *why);

/* A seed or a count of rounds. A variable that is set, but not to a number, ends the program. */
uint64_t number_from_environment(const char *name, uint64_t otherwise);

double seconds_now(void);

/* Whether TDICT_TEST_FULL_SIZE=1 asks for what is too large for every run. */
bool is_full_size(void);

/* A handle that is released when it leaves scope. */
#define AUTO __attribute__((cleanup(release_dict_at)))
void release_dict_at(tdict **td);

/* Paths in this test's scratch directory, and in tests/data. Each lasts for the next few calls. */
const char *scratch_path(const char *name);
const char *data_path(const char *name);

/* tdict_add(), in place of any entry of that key. */
void put_zeros(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features);

/* Likewise, a leaf holding first, first + 1, ... in row-major order, converted to `dtype`. */
void add_ramp(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features, double first);

/* A leaf's values in row-major order, to be freed. `count` may be NULL. */
double *read_values(const tdict *td, tdict_key key, size_t *count);

#define ASSERT_VALUES(td, key, ...)                                                                \
    assert_values(td, key, TDICT_LIST_(double, __VA_ARGS__), TDICT_COUNT_(double, __VA_ARGS__),    \
                  __LINE__)
void assert_values(const tdict *td, tdict_key key, const double *expected, size_t count, int line);

bool dicts_equal(const tdict *a, const tdict *b);

/* Wait for a child, and fail unless it exited with 0. */
void assert_child_succeeds(pid_t child);

#endif
