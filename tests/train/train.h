/* The parts of test_train, and PyTorch's results for them to match. */
#ifndef TESTS_TRAIN_TRAIN_H
#define TESTS_TRAIN_TRAIN_H

#include "support/gpu.h"
#include "support/support.h"

void add_cache_cases(Suite *suite);
void add_bag_cases(Suite *suite);
void add_optimizer_cases(Suite *suite);

/* A file of $TDICT_ORACLES, or else of tests/data/training, nested at the dots in its keys. */
tdict *open_oracle(const char *name);

/* Values agree within the oracles' tolerance. `what` is for the message. */
void assert_close(const float *got, const float *wanted, size_t count, const char *what);

#endif
