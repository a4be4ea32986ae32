/* Dicts to save, share and send. */
#ifndef TESTS_SUPPORT_SAMPLES_H
#define TESTS_SUPPORT_SAMPLES_H

#include "contents.h"

#define OBS TDICT_KEY("obs")
#define REWARD TDICT_KEY("next", "reward")
#define TASK TDICT_KEY("task")

/* Batch size [4]. OBS is float32 [4, 2] and REWARD int64 [4], both counting up from `first`, and
 * TASK is the string "reach". */
tdict *new_sample(double first);
bool is_sample(const tdict *td, double first);

/* Batch size [2], and one float32 leaf of zeros, OBS, of `bytes` in all. */
tdict *new_bulk(int64_t bytes);

/* Every dtype, dim names, nested dicts, a stack of unlike members, both kinds of non-tensor entry
 * and odd keys. tests/data/native-v1.tdict holds this dict, so it must not change. */
tdict *new_menagerie(void);

tdict *new_many_leaves(int count);
void assert_many_leaves(const tdict *td, int count);

/* Batch size [rows], and one uint8 leaf, OBS, of random bytes. */
tdict *new_noise(int64_t rows, int64_t row_bytes);

#endif
