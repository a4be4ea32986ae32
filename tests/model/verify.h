/* Between the model and the library's types, and the comparison of the two. */
#ifndef TESTS_MODEL_VERIFY_H
#define TESTS_MODEL_VERIFY_H

#include "world.h"

/* These last as long as the round. */
tdict_key key_of(const char *path);
tdict_shape dims_of(shape of);

/* A handle's kind and entries, on one line. */
const char *outline(const handle *of);

/* Fail the round unless the batch size, lock, keys, dtypes, shapes and values are the model's. */
void verify(const handle *live);

#endif
