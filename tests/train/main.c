/* The row cache, the embedding bag and the optimizer. */
#include "train.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

tdict *open_oracle(const char *name)
{
    const char *folder = getenv("TDICT_ORACLES");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.safetensors", folder ? folder : data_path("training"), name);
    AUTO tdict *flat = NULL;
    tdict *nested;
    OK(tdict_open(path, TDICT_OPTS(tdict_open_opts, .flags = TDICT_ALIGN), &flat));
    OK(tdict_unflatten_keys(flat, ".", &nested));
    return nested;
}

void assert_close(const float *got, const float *wanted, size_t count, const char *what)
{
    for (size_t i = 0; i < count; i++)
        if (!(fabs((double)got[i] - wanted[i]) <= 1e-6 + 1e-5 * fabsf(wanted[i])))
            ck_abort_msg("%s: element %zu is %.9g, not %.9g", what, i, got[i], wanted[i]);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("train");
    add_cache_cases(suite);
    add_bag_cases(suite);
    add_optimizer_cases(suite);
    return suite;
}
