#include "ranks.h"

#include "base/random.h"

#include <stdarg.h>
#include <stdio.h>

int me, ranks;
tdict_mpi *mpi;
char situation[256];

static void open_handle(void)
{
    situation[0] = '\0';
    OK(tdict_mpi_new(MPI_COMM_WORLD, &mpi));
}

static void close_handle(void)
{
    tdict_mpi_release(mpi);
    mpi = NULL;
}

TCase *add_mpi_case(Suite *suite, const char *name)
{
    TCase *tests = add_kinds_case(suite, name);
    tcase_add_checked_fixture(tests, open_handle, close_handle);
    return tests;
}

void now_trying(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    strcpy(situation, ", ");
    vsnprintf(situation + 2, sizeof situation - 2, format, args);
    va_end(args);
}

const char *words(const char *format, ...)
{
    char *text;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    ck_assert_int_ge(length, 0);
    return keep_text(text);
}

int next_rank(void)
{
    return (me + 1) % ranks;
}

int previous_rank(void)
{
    return (me + ranks - 1) % ranks;
}

tdict *copy_of(const tdict *td)
{
    return MADE(tdict_clone, td, TDICT_IN_HEAP);
}

tdict *lazy_rows(const tdict *td, int dim)
{
    tdict_list *rows = PIECES(tdict_unbind, td, dim);
    return MADE(tdict_lazy_stack, tdict_list_items(rows), tdict_list_size(rows), dim);
}

tdict *rows_of(tdict_shape batch, int seed)
{
    tdict *td = ramp_dict(batch, OBS, TDICT_SHAPE(3), 100 * seed + 0.5);
    add_ramp(td, REWARD, TDICT_FLOAT64, TDICT_NO_DIMS, 100 * seed + 0.25);
    add_ramp(td, FLAGS, TDICT_INT16, TDICT_SHAPE(5), 10 * seed + 1);
    add_ramp(td, ID, TDICT_INT64, TDICT_SHAPE(3), 1000 * seed + 2);
    return copy_of(td);
}

tdict *part_of(int seed)
{
    return rows_of(PART_BATCH, seed);
}

tdict *whole_of(int seed)
{
    tdict *parts[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        parts[rank] = part_of(seed + rank);
    return MADE(tdict_stack, parts, (size_t)ranks, 0, NULL);
}

void release_request_at(tdict_mpi_request **request)
{
    tdict_mpi_request_release(*request);
}

void pass_on(const tdict *out, tdict *in)
{
    REQUEST *sending = NULL;
    OK(tdict_mpi_send_async(mpi, out, next_rank(), 0, &sending));
    OK(tdict_mpi_receive_(mpi, in, previous_rank(), 0, NULL));
    OK(tdict_mpi_wait(sending, TDICT_FOREVER, NULL));
}

tdict *pass_on_anew(const tdict *out, const tdict_place *place)
{
    REQUEST *sending = NULL;
    tdict *in;
    OK(tdict_mpi_send_async(mpi, out, next_rank(), 0, &sending));
    OK(tdict_mpi_receive(mpi, previous_rank(), 0, place, &in, NULL));
    OK(tdict_mpi_wait(sending, TDICT_FOREVER, NULL));
    return keep_dict(in);
}

void assert_same_on_all(const void *bytes, size_t size)
{
    uint64_t mine = tdi_fingerprint(bytes, size), first = mine;
    PMPI_Bcast(&first, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    ck_assert_msg(mine == first, "rank 0 has other bytes; the last error here is: %s",
                  tdict_last_error());
}

void assert_leaves_same_on_all(const tdict *td)
{
    uint32_t sums[64] = {0};
    tdict_key_list *keys;
    OK(tdict_keys(td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    ck_assert_uint_le(tdict_key_list_size(keys), COUNT(sums));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++)
        OK(tdict_checksum(td, tdict_key_list_at(keys, i), &sums[i]));
    tdict_key_list_release(keys);
    assert_same_on_all(sums, sizeof sums);
}
