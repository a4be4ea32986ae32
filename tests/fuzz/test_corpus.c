/* The fuzzers' seeds and past finds, through the same targets. A file's name says what to expect:
 * those that start with "good-" are accepted, and those with "bad-" refused. */
#include "base/crc32.h"
#include "fuzz.h"
#include "io/codec/json.h"
#include "support/files.h"

#include <glob.h>
#include <limits.h>

/* Enough for every format to be saved in. */
enum { CHOICES = TDICT_FORMAT_LZ4 };

static const char *missing_library(const char *path)
{
#ifndef HAVE_LZ4
    if (strstr(path, "corpus/snapshot"))
        return "this build lacks liblz4";
#endif
#ifndef HAVE_BZIP2
    if (strstr(basename(path), "bzip2"))
        return "this build lacks libbz2";
#endif
#ifndef HAVE_LZMA
    if (strstr(basename(path), "lzma"))
        return "this build lacks liblzma";
#endif
    if (strstr(path, "good-largest-integer") && tdi_json_largest_integer() < UINT64_MAX)
        return "it needs json-c 0.14";
    return NULL;
}

static void replay_file(const target *parser, const char *path)
{
    const char *name = basename(path);
    bool is_good = strncmp(name, "good-", strlen("good-")) == 0;
    ck_assert_msg(is_good || strncmp(name, "bad-", strlen("bad-")) == 0, "rename '%s'", path);
    size_t size;
    AUTO_FREE char *data = read_file(path, &size);
    /* A target that aborts does not know the name, but Check reports the last one marked. */
    tcase_fn_start(name, path, 0);
    /* The first choice is the fuzzer's own, and the others differ from it in every option. */
    uint32_t choice = tdi_crc32(0, data, size);
    for (int i = 0; i < CHOICES; i++, choice += 0x9E3779B1)
        REQUIRE(run_target(parser, data, size, choice, scratch_path(".")) == is_good, "'%s' was %s",
                path, is_good ? "refused" : "accepted");
}

START_TEST(each_file_is_accepted_or_refused_as_its_name_says)
{
    char pattern[PATH_MAX];
    glob_t files;
    snprintf(pattern, sizeof pattern, "%s/%s/*", data_path("../fuzz/corpus"), targets[_i].name);
    ck_assert_msg(glob(pattern, 0, NULL, &files) == 0, "there is no %s", pattern);
    for (char **path = files.gl_pathv; *path; path++)
        if (missing_library(*path))
            report_skip(*path, missing_library(*path));
        else
            replay_file(&targets[_i], *path);
    globfree(&files);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("corpus");
    tcase_add_loop_test(add_case(suite, "corpus"),
                        each_file_is_accepted_or_refused_as_its_name_says, 0, target_count);
    return suite;
}
