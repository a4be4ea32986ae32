/* What the parts of test_mpi share. Dicts that these return last until the end of the test. */
#ifndef TESTS_MPI_RANKS_H
#define TESTS_MPI_RANKS_H

#include "support/kinds.h"

#include <tdict/mpi.h>

enum { MOST_RANKS = 8 };

extern int me, ranks;

/* On MPI_COMM_WORLD, and new for each test. */
extern tdict_mpi *mpi;

void add_transfer_cases(Suite *suite);
void add_collective_cases(Suite *suite);
void add_form_cases(Suite *suite);
void add_non_tensor_cases(Suite *suite);
void add_traffic_cases(Suite *suite);
void add_refusal_cases(Suite *suite);
void add_reduce_cases(Suite *suite);
void add_feeding_cases(Suite *suite);
void add_process_group_cases(Suite *suite);
void add_handle_cases(Suite *suite);
void add_large_cases(Suite *suite);

/* For before MPI_Init(). */
void try_before_init(void);
void start_readers(void);
void stop_readers(void);

/* add_kinds_case(), with `mpi`. */
TCase *add_mpi_case(Suite *suite, const char *name);

/* Say where in its loops a test is, in case it fails. */
void now_trying(const char *format, ...) TDICT_PRINTF_(1);
extern char situation[256];

/* SKIP(), said once for all ranks. */
#define ALL_SKIP(why)                                                                              \
    do {                                                                                           \
        if (!me)                                                                                   \
            SKIP(why);                                                                             \
        return;                                                                                    \
    } while (0)

#ifdef __SANITIZE_ADDRESS__
enum { SANITIZED = true };
#else
enum { SANITIZED = false };
#endif

/* The neighbours in a ring. */
int next_rank(void);
int previous_rank(void);

#define OBS TDICT_KEY("obs")
#define ID TDICT_KEY("id")
#define REWARD TDICT_KEY("next", "reward")
#define FLAGS TDICT_KEY("next", "flags")
#define PART_BATCH TDICT_SHAPE(3, 2)

/* One arena on the heap, in which no leaf fills its last line. Each value grows with `seed`. */
tdict *rows_of(tdict_shape batch, int seed);
tdict *part_of(int seed);

/* The parts of `seed`, `seed + 1`, ... as the rows of a dense dict, one for each rank. */
tdict *whole_of(int seed);

tdict *copy_of(const tdict *td);
tdict *lazy_rows(const tdict *td, int dim);

#define ASSERT_EQUAL(td, expected)                                                                 \
    ck_assert_msg(dicts_equal(td, expected), "%s is not %s", #td, #expected)

/* A request that is released when it leaves scope. */
#define REQUEST __attribute__((cleanup(release_request_at))) tdict_mpi_request
void release_request_at(tdict_mpi_request **request);

/* Send to the next rank while receiving from the previous one. */
void pass_on(const tdict *out, tdict *in);

/* The same into a new dict. */
tdict *pass_on_anew(const tdict *out, const tdict_place *place);

/* These are collective. */
void assert_same_on_all(const void *bytes, size_t size);
void assert_leaves_same_on_all(const tdict *td);

/* FAILS(), with the very same message on every rank. */
#define ALL_FAIL(call, status, words)                                                              \
    do {                                                                                           \
        FAILS(call, status, words);                                                                \
        assert_same_on_all(tdict_last_error(), strlen(tdict_last_error()));                        \
    } while (0)

/* snprintf() into text that lasts until the end of the test. */
const char *words(const char *format, ...) TDICT_PRINTF_(1);

#endif
