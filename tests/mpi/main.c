/* The tests of libtdict-mpi. test_mpi.sh starts this under mpirun. Every rank runs every test. With
 * two ranks those are the large payloads, and with four or more all the others. */
#include "ranks.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's name for it */
void __wrap__ck_assert_failed(const char *file, int line, const char *expression,
                              const char *format, ...) TDICT_PRINTF_(4);

/* check would go on to the next test, and leave the other ranks waiting in this one. mpirun ends
 * them all when one exits. */
void __wrap__ck_assert_failed(const char *file, int line, const char *expression,
                              const char *format, ...)
{
    char message[4096] = "";
    va_list args;
    va_start(args, format);
    if (format)
        vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fprintf(stderr, "%s:%d: %s failed on rank %d of %d%s: %s\n", file, line, tcase_name(), me,
            ranks, situation, format ? message : expression);
    _exit(EXIT_FAILURE);
}
/* NOLINTEND(bugprone-reserved-identifier) */

#ifdef __SANITIZE_ADDRESS__
/* Open MPI's plug-ins stay loaded, so that mpi/leaks can name them. */
int dlclose(void *library)
{
    (void)library;
    return 0;
}
#endif

static void finish(void)
{
    int finished;
    MPI_Finalized(&finished);
    if (!finished)
        MPI_Finalize();
    stop_readers();
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("mpi");
    setenv("CK_FORK", "no", 1);
    try_before_init();
    start_readers();
    MPI_Init(NULL, NULL);
    atexit(finish);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (me)
        setenv("CK_VERBOSITY", "silent", 1);
    if (ranks == 2) {
        add_large_cases(suite);
        return suite;
    }
    if (ranks < 4 || ranks > MOST_RANKS) {
        fprintf(stderr, "test_mpi needs 2 ranks, or from 4 to %d\n", MOST_RANKS);
        exit(EXIT_FAILURE);
    }
    add_transfer_cases(suite);
    add_collective_cases(suite);
    add_form_cases(suite);
    add_non_tensor_cases(suite);
    add_traffic_cases(suite);
    add_refusal_cases(suite);
    add_reduce_cases(suite);
    add_feeding_cases(suite);
    add_process_group_cases(suite);
    add_handle_cases(suite); /* the last of which ends MPI */
    return suite;
}
