/* Making and releasing a handle, and checking that MPI can be used. */
#include "mpi/communicator.h"

#include "base/random.h"

#include <pthread.h>

/* MPI_Initialized() stays true in a forked child, which must not use MPI. */
static bool forked_from_rank;

static void note_fork(void)
{
    int started;
    MPI_Initialized(&started);
    forked_from_rank = started;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

void tdi_mpi_failed(int code, const char *call)
{
    char reason[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, reason, &length);
    tdi_error_set("%s failed: %s", call, reason);
}

static bool is_running(void)
{
    int started, ended;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    return started && !ended;
}

bool tdi_mpi_is_live(const tdict_mpi *mpi)
{
    return mpi && !forked_from_rank && is_running();
}

#define in_forked_child()                                                                          \
    tdi_fail(TDICT_E_STATE, "a forked child cannot use MPI; leave that to its rank")

tdict_status tdi_mpi_check(const tdict_mpi *mpi)
{
    if (TDI_LIKELY(tdi_mpi_is_live(mpi)))
        return TDICT_OK;
    if (!mpi)
        return tdi_missing("mpi");
    if (forked_from_rank)
        return in_forked_child();
    return tdi_fail(TDICT_E_STATE, "MPI has been finalised");
}

tdict_status tdi_check_rank(const tdict_mpi *mpi, int rank)
{
    if (rank < 0 || rank >= mpi->size)
        return tdi_fail(TDICT_E_INDEX, "there is no rank %d among %d", rank, mpi->size);
    return TDICT_OK;
}

static tdict_status check_communicator(MPI_Comm comm)
{
    int is_inter;
    if (!is_running())
        return tdi_fail(
            TDICT_E_STATE,
            "MPI is not running; a rank calls MPI_Init() first, and its workers never do");
    if (forked_from_rank)
        return in_forked_child();
    if (comm == MPI_COMM_NULL)
        return tdi_fail(TDICT_E_ARG, "the communicator is MPI_COMM_NULL");
    TDI_TRY(TDI_MPI(MPI_Comm_test_inter, comm, &is_inter));
    if (is_inter)
        return tdi_fail(TDICT_E_UNSUPPORTED, "it is an inter-communicator; merge it first");
    return TDICT_OK;
}

static tdict_status duplicate(MPI_Comm comm, MPI_Comm *out)
{
    TDI_TRY(TDI_MPI(MPI_Comm_dup, comm, out));
    return TDI_MPI(MPI_Comm_set_errhandler, *out, MPI_ERRORS_RETURN);
}

static tdict_status connect_ranks(tdict_mpi *self, MPI_Comm comm)
{
    int *largest_tag, is_known;
    TDI_TRY(duplicate(comm, &self->comm));
    TDI_TRY(duplicate(comm, &self->transfer_comm));
    TDI_TRY(TDI_MPI(MPI_Comm_rank, comm, &self->rank));
    TDI_TRY(TDI_MPI(MPI_Comm_size, comm, &self->size));
    TDI_TRY(TDI_MPI(MPI_Type_contiguous, TDI_ALIGNMENT, MPI_BYTE, &self->line));
    TDI_TRY(TDI_MPI(MPI_Type_commit, &self->line));
    TDI_TRY(TDI_MPI(MPI_Comm_get_attr, MPI_COMM_WORLD, MPI_TAG_UB, &largest_tag, &is_known));
    self->largest_tag = is_known ? *largest_tag : INT16_MAX;
    return TDICT_OK;
}

static void disconnect(tdict_mpi *self)
{
    if (self->line != MPI_DATATYPE_NULL)
        MPI_Type_free(&self->line);
    if (self->transfer_comm != MPI_COMM_NULL)
        MPI_Comm_free(&self->transfer_comm);
    if (self->comm != MPI_COMM_NULL)
        MPI_Comm_free(&self->comm);
}

static void free_group(MPI_Group *group)
{
    if (*group != MPI_GROUP_NULL)
        MPI_Group_free(group);
}

/* What other worlds, as after MPI_Comm_spawn(), call this process. It is above every rank. */
static int64_t name_in_other_worlds(void)
{
    static _Atomic int64_t name;
    atomic_compare_exchange_strong(&name, &(int64_t){0},
                                   (int64_t)(tdi_entropy() >> 2 | 1ull << 62));
    return name;
}

static tdict_status name_processes(const tdict_mpi *self, int64_t *names)
{
    TDI_CLEANUP(free_group) MPI_Group ours = MPI_GROUP_NULL;
    TDI_CLEANUP(free_group) MPI_Group world = MPI_GROUP_NULL;
    int64_t own = name_in_other_worlds();
    TDI_TRY(TDI_MPI(MPI_Allgather, &own, 1, MPI_INT64_T, names, 1, MPI_INT64_T, self->comm));
    TDI_TRY(TDI_MPI(MPI_Comm_group, self->comm, &ours));
    TDI_TRY(TDI_MPI(MPI_Comm_group, MPI_COMM_WORLD, &world));
    for (int rank = 0, in_world; rank < self->size; rank++) {
        TDI_TRY(TDI_MPI(MPI_Group_translate_ranks, ours, 1, &rank, world, &in_world));
        if (in_world != MPI_UNDEFINED)
            names[rank] = in_world;
    }
    return TDICT_OK;
}

/* The ranks allocate together, so that none is left waiting for one that could not. */
static tdict_status allocate(const tdict_mpi *model, tdict_mpi **out)
{
    TDI_AUTO_FREE tdict_mpi *self = malloc(sizeof *self);
    TDI_AUTO_FREE tdi_mpi_header *headers = calloc((size_t)model->size, sizeof *headers);
    TDI_AUTO_FREE int64_t *processes = calloc((size_t)model->size, sizeof *processes);
    int first[] = {out ? model->size : model->rank,
                   self && headers && processes ? model->size : model->rank};
    TDI_TRY(TDI_MPI(MPI_Allreduce, MPI_IN_PLACE, first, 2, MPI_INT, MPI_MIN, model->comm));
    if (first[0] < model->size || !out)
        return tdi_fail(TDICT_E_ARG, "rank %d: 'out' is NULL", first[0]);
    if (first[1] < model->size || !self || !processes)
        return tdi_fail(TDICT_E_NO_MEMORY, "rank %d: out of memory", first[1]);
    TDI_TRY(name_processes(model, processes));
    *self = *model;
    self->processes = TDI_TAKE(processes);
    self->headers = TDI_TAKE(headers);
    *out = TDI_TAKE(self);
    return TDICT_OK;
}

tdict_status tdict_mpi_new(MPI_Comm comm, tdict_mpi **out)
{
    if (out)
        *out = NULL;
    TDI_TRY(check_communicator(comm));
    tdict_mpi model = {.refs = 1,
                       .comm = MPI_COMM_NULL,
                       .transfer_comm = MPI_COMM_NULL,
                       .line = MPI_DATATYPE_NULL};
    tdict_status status = connect_ranks(&model, comm);
    if (!status)
        status = allocate(&model, out);
    if (status)
        disconnect(&model);
    return status;
}

void tdict_mpi_release(tdict_mpi *mpi)
{
    if (!mpi || --mpi->refs)
        return;
    tdi_abandon_requests(mpi);
    if (tdi_mpi_is_live(mpi))
        disconnect(mpi);
    for (int i = 0; i < TDI_KEPT_LAYOUTS; i++)
        tdi_layout_release(mpi->layouts[i]);
    for (int i = 0; i < TDI_KEPT_BUFFERS; i++)
        tdi_storage_drop(mpi->buffers[i], 1);
    free(mpi->headers);
    free(mpi->processes);
    free(mpi);
}

int tdict_mpi_rank(const tdict_mpi *mpi)
{
    return mpi ? mpi->rank : -1;
}

int tdict_mpi_size(const tdict_mpi *mpi)
{
    return mpi ? mpi->size : 0;
}
