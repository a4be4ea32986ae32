/* Random arguments, each made for the library and for the model at once. */
#ifndef TESTS_MODEL_GENERATE_H
#define TESTS_MODEL_GENERATE_H

#include "verify.h"

shape random_batch(void);
tdict_dtype random_dtype(void);
double random_value(void);

/* One of `count` dims, and either of the two ways to write it. Now and then, and always if there
 * are none, it is out of range: then the next call must fail, and the result is false. */
bool random_dim(int count, int *dim, int *written);

/* The same number of elements. `written` may have a -1. */
shape random_reshaping(shape of, shape *written);

/* Mostly a path that `in` has. */
const char *random_path(const dict *in);

/* Row-major values laid out in memory with gaps, in any order of dims, and some backwards. */
tdict_array scattered_array(const double *values, tdict_dtype dtype, shape of);

/* New random values, and memory that holds them. */
entry random_leaf(const char *path, tdict_dtype dtype, shape of, tdict_array *array);
tdict_array random_mask(shape of, const double **flags);

/* Bind a random leaf or non-tensor entry. False if the library refused, as it was expected to. */
bool bind_random(tdict *td, entry *like);

/* Some of the usual keys, under no batch dims. */
dict *random_layout(void);

/* A dict with the entries of `layout` under another batch size. It, and each dict in or behind it,
 * may be of any kind. */
handle *build(const dict *layout, shape batch);

handle *lazy_stack_of(handle *const *members, int count, int dim);

/* A dict of this batch size that goes well with `like`: a new one, or a view of a live one. */
handle *partner(handle *like, shape batch);

typedef struct any_index {
    tdict_idx terms;
    const char *text;
    bool valid, has_arrays;
    selection chosen;
} any_index;

/* If it is not valid, the next call must fail. */
any_index random_index(shape batch);

/* Slices if they can, or else index arrays, that give `wanted`. Not valid if nothing does. */
any_index index_giving(shape batch, shape wanted);

#endif
