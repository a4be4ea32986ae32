/* Rows that prove their own wholeness: every value in every leaf follows from the row's tag.
 * Nothing here asserts, so any process or thread may use it. The dicts must be contiguous. */
#ifndef TESTS_SUPPORT_TAGGED_ROWS_H
#define TESTS_SUPPORT_TAGGED_ROWS_H

#include <tdict/tdict.h>

#define PROOF_TAG TDICT_KEY("tag")
#define PROOF_BODY TDICT_KEY("body")
#define PROOF_ECHO TDICT_KEY("next", "echo")
#define PROOF_EPISODE TDICT_KEY("episode")
#define PROOF_DONE TDICT_KEY("next", "done")

/* Tags that agree when divided by EPISODE_STEPS are the steps of one episode. */
enum { TORN = -1, EPISODE_STEPS = 8 };

/* Episode numbers soon repeat, except between tags that differ in this bit. */
enum { PROOF_STREAM_BIT = 40 };

/* Rows with tags from `first_tag` up, and `width` values in each of the two wide leaves. */
tdict *new_proof(tdict_shape batch_size, int64_t width, int64_t first_tag);
void write_proof(tdict *td, int64_t first_tag);

/* The tag of a row, counted in row-major order, or TORN. */
int64_t proven_tag(const tdict *td, int64_t row);

/* The first tag of `count` whole rows whose tags count up, or else TORN. */
int64_t proven_run(const tdict *td, int64_t first_row, int64_t count);

/* Whether such a run also lies within one episode. */
bool is_proven_slice(const tdict *td, int64_t first_row, int64_t length);

/* Whether every node in the tree of priorities has the sum and the least of its children. */
bool priorities_are_exact(const tdict_replay *replay);

#endif
