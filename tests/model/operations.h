/* The steps of a round. Each makes a call on `h`, and on the model if the call succeeds. */
#ifndef TESTS_MODEL_OPERATIONS_H
#define TESTS_MODEL_OPERATIONS_H

#include "generate.h"

typedef struct operation {
    const char *name;
    int weight;
    /* False if the call was refused, or not made because the headers leave its result open. */
    bool (*run)(handle *h);
} operation;

/* Each ends with an operation that has no name. */
extern const operation view_operations[], copy_operations[], write_operations[], key_operations[],
    storage_operations[];

/* Check that tdict_backing_of() gives `backing`, if there is any leaf to have one. */
void verify_backing(const handle *live, tdict_backing backing);

/* A model with cells of its own. If `dense`, it has the keys of all members, in promoted dtypes. */
dict *copy_dict(const dict *of, tdict_backing backing, bool dense);

/* A call that needs the entry to exist throughout must fail without it; then this gives NULL. */
const entry *needed_entry(const dict *in, const char *path);

#endif
