#include "support.h"

#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { TIMEOUT_SECONDS = 240, PATHS_KEPT = 8 };

static char run_directory[PATH_MAX / 2], test_directory[PATH_MAX];

static const char *join_path(const char *directory, const char *name)
{
    static char paths[PATHS_KEPT][2 * PATH_MAX];
    static size_t next;
    char *path = paths[next++ % PATHS_KEPT];
    snprintf(path, sizeof paths[0], "%s/%s", directory, name);
    return path;
}

const char *scratch_path(const char *name)
{
    return join_path(test_directory, name);
}

const char *data_path(const char *name)
{
    return join_path(TEST_DATA_DIRECTORY, name);
}

static void make_test_directory(void)
{
    snprintf(test_directory, sizeof test_directory, "%s/XXXXXX", run_directory);
    ck_assert_ptr_nonnull(mkdtemp(test_directory));
}

TCase *add_case(Suite *suite, const char *name)
{
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    tcase_add_checked_fixture(tests, make_test_directory, NULL);
    suite_add_tcase(suite, tests);
    return tests;
}

void report_skip(const char *test, const char *why)
{
    printf("SKIPPED %s: %s\n", test, why);
    fflush(stdout);
}

uint64_t number_from_environment(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    if (!text || !*text)
        return otherwise;
    char *end;
    uint64_t value = strtoull(text, &end, 0);
    if (*end) {
        fprintf(stderr, "%s is '%s', which is not a number\n", name, text);
        exit(EXIT_FAILURE);
    }
    return value;
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

bool is_full_size(void)
{
    const char *choice = getenv("TDICT_TEST_FULL_SIZE");
    return choice && !strcmp(choice, "1");
}

void release_dict_at(tdict **td)
{
    tdict_release(*td);
}

/* Room for a leaf's values as doubles, described by `array`. */
static double *room_for(const tdict *td, tdict_key key, tdict_array *array, size_t *count)
{
    tdict_entry_info info;
    OK(tdict_describe(td, key, &info));
    *count = 1;
    for (int d = 0; d < info.rank; d++)
        *count *= (size_t)info.shape[d];
    double *values = calloc(*count + 1, sizeof *values);
    ck_assert_ptr_nonnull(values);
    *array = tdict_array_of(values, TDICT_FLOAT64, (tdict_shape){info.rank, info.shape});
    return values;
}

void put_zeros(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features)
{
    if (tdict_contains(td, key))
        OK(tdict_delete(td, key));
    OK(tdict_add(td, key, dtype, features));
}

void add_ramp(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features, double first)
{
    put_zeros(td, key, dtype, features);
    tdict_array array;
    size_t count;
    double *values = room_for(td, key, &array, &count);
    for (size_t i = 0; i < count; i++)
        values[i] = first + (double)i;
    OK(tdict_set_(td, key, &array));
    free(values);
}

double *read_values(const tdict *td, tdict_key key, size_t *count)
{
    tdict_array array;
    size_t found;
    double *values = room_for(td, key, &array, &found);
    OK(tdict_read(td, key, &array));
    if (count)
        *count = found;
    return values;
}

void assert_values(const tdict *td, tdict_key key, const double *expected, size_t count, int line)
{
    size_t found;
    double *values = read_values(td, key, &found);
    ck_assert_msg(found == count, "line %d: %zu values, expected %zu", line, found, count);
    for (size_t i = 0; i < count; i++)
        if (values[i] != expected[i])
            ck_abort_msg("line %d: value %zu is %g, expected %g", line, i, values[i], expected[i]);
    free(values);
}

bool dicts_equal(const tdict *a, const tdict *b)
{
    bool equal = false;
    OK(tdict_equal(a, b, &equal));
    return equal;
}

void assert_child_succeeds(pid_t child)
{
    int status = 0;
    ck_assert_int_eq(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == 0, "the child ended with status 0x%x",
                  (unsigned)status);
}

static int remove_path(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    (void)file;
    (void)kind;
    (void)walk;
    return remove(path);
}

int main(void)
{
    const char *temp = getenv("TMPDIR");
    snprintf(run_directory, sizeof run_directory, "%s/tdict-test-XXXXXX",
             temp && *temp ? temp : "/var/tmp");
    if (!mkdtemp(run_directory)) {
        perror(run_directory);
        return EXIT_FAILURE;
    }
    SRunner *runner = srunner_create(test_suite());
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    nftw(run_directory, remove_path, 16, FTW_DEPTH | FTW_PHYS);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
