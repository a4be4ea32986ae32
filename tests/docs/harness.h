/* For the harnesses, PAGE.c.in, which give a page's fragments their variables and check what they
 * did. A call that fails ends the program, even where the fragment ignores its status. */
#ifndef TESTS_DOCS_HARNESS_H
#define TESTS_DOCS_HARNESS_H

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tdict/tdict.h>

#define OBS TDICT_KEY("obs")
#define REWARD TDICT_KEY("reward")
#define WEIGHT TDICT_KEY("weight")

/* Set this to let the next failure pass, if it is that one. */
static tdict_status expected_failure;

static inline void require(bool holds, const char *file, int line, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "%s:%d: %s\n", file, line, what);
    exit(1);
}

/* It gives an int, since the status has been checked and so may be ignored. */
static inline int checked(tdict_status status, const char *file, int line)
{
    if (status) {
        require(status == expected_failure, file, line, tdict_last_error());
        expected_failure = TDICT_OK;
    }
    return (int)status;
}

#define REQUIRE(condition) require(condition, __FILE__, __LINE__, "not true: " #condition)
#define CHECKED(call) checked(call, __FILE__, __LINE__)
#include "checked_calls.h"

/* A dict with one float32 leaf, all of whose elements are `value`. */
static inline tdict *filled(tdict_shape batch_size, tdict_key key, tdict_shape features,
                            double value)
{
    tdict *td;
    tdict_new(batch_size, &td);
    tdict_add(td, key, TDICT_FLOAT32, features);
    tdict_fill_(td, key, tdict_real(value));
    return td;
}

static inline float *floats(const tdict *td, tdict_key key)
{
    float *data = tdict_data(td, key, TDICT_FLOAT32);
    require(data, __FILE__, __LINE__, tdict_last_error());
    return data;
}

static inline bool equal(const tdict *a, const tdict *b)
{
    bool same;
    tdict_equal(a, b, &same);
    return same;
}

static inline int64_t rows_of(const tdict *td)
{
    return tdict_batch_size(td).dims[0];
}

#endif
