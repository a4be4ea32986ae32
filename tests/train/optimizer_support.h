/* What the optimizer's tests share. */
#ifndef TESTS_TRAIN_OPTIMIZER_SUPPORT_H
#define TESTS_TRAIN_OPTIMIZER_SUPPORT_H

#include "train.h"

void add_optimizer_oracle_cases(Suite *suite);
void add_optimizer_memory_cases(Suite *suite);
void add_optimizer_checkpoint_cases(Suite *suite);

#define OPTIMIZER __attribute__((cleanup(release_optimizer_at))) tdict_optimizer
void release_optimizer_at(tdict_optimizer **optimizer);

#define KEY_LIST __attribute__((cleanup(release_keys_at))) tdict_key_list
void release_keys_at(tdict_key_list **keys);
tdict_key_list *leaf_keys(const tdict *td);

tdict_optimizer_opts defaults_of(tdict_algorithm algorithm);
tdict_optimizer *new_optimizer(tdict *parameters, const tdict_optimizer_opts *opts);
tdict_step_info take_step(tdict_optimizer *optimizer, const tdict *gradients);

#define BODY TDICT_KEY("body", "weight")
#define BIAS TDICT_KEY("body", "bias")
#define HEAD TDICT_KEY("head")

/* BODY [3, width], BIAS [3], HEAD [37], a scalar and an empty leaf, all under `batch`. */
tdict *new_model(tdict_shape batch, int64_t width, tdict_dtype dtype, uint64_t seed);

/* Values from -1 to 1 that every dtype holds exactly. */
void fill_randomly(tdict *td, uint64_t seed);

tdict *clone_of(const tdict *td, const tdict_place *place);

/* A copy of the state. */
tdict *state_of(const tdict_optimizer *optimizer);

/* The same leaves, bit for bit, so that NaN equals itself. Those of `b` are first converted to
 * the dtypes of those of `a`. */
void assert_same_bits(const tdict *a, const tdict *b);
void assert_same_state(const tdict_optimizer *a, const tdict_optimizer *b);
void assert_state_is(const tdict_optimizer *optimizer, const tdict *state);

#endif
