#include "wiretap.h"

static bool is_listening;
static traffic heard;
int mpi_objects;

void start_listening(void)
{
    heard = (traffic){0};
    is_listening = true;
}

traffic stop_listening(void)
{
    is_listening = false;
    return heard;
}

static int note(int result, const void *buffer, int count, MPI_Datatype type, bool is_readable)
{
    if (!is_listening)
        return result;
    int size;
    PMPI_Type_size(type, &size);
    message it = {buffer, (int64_t)count * size};
    heard.calls++;
    if (is_readable && memmem(buffer, (size_t)it.bytes, TELLTALE, strlen(TELLTALE)))
        heard.structures++;
    else if (it.bytes >= PAYLOAD_BYTES && heard.payload_count++ < (int)COUNT(heard.payloads))
        heard.payloads[heard.payload_count - 1] = it;
    return result;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own */
int MPI_Isend(const void *data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request *request)
{
    return note(PMPI_Isend(data, count, type, rank, tag, comm, request), data, count, type, true);
}

int MPI_Irecv(void *data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request *request)
{
    return note(PMPI_Irecv(data, count, type, rank, tag, comm, request), data, count, type, false);
}

int MPI_Bcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm)
{
    return note(PMPI_Bcast(data, count, type, root, comm), data, count, type, true);
}

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
    return note(PMPI_Allreduce(in, out, count, type, op, comm), out, count, type, false);
}

int MPI_Scatter(const void *in, int count, MPI_Datatype type, void *out, int out_count,
                MPI_Datatype out_type, int root, MPI_Comm comm)
{
    return note(PMPI_Scatter(in, count, type, out, out_count, out_type, root, comm),
                out == MPI_IN_PLACE ? in : out, count, type, false);
}

int MPI_Gather(const void *in, int count, MPI_Datatype type, void *out, int out_count,
               MPI_Datatype out_type, int root, MPI_Comm comm)
{
    return note(PMPI_Gather(in, count, type, out, out_count, out_type, root, comm),
                in == MPI_IN_PLACE ? out : in, count, type, false);
}

int MPI_Allgather(const void *in, int count, MPI_Datatype type, void *out, int out_count,
                  MPI_Datatype out_type, MPI_Comm comm)
{
    return note(PMPI_Allgather(in, count, type, out, out_count, out_type, comm), out, out_count,
                out_type, false);
}

int MPI_Iallgather(const void *in, int count, MPI_Datatype type, void *out, int out_count,
                   MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request)
{
    return note(PMPI_Iallgather(in, count, type, out, out_count, out_type, comm, request), in,
                count, type, true);
}

int MPI_Comm_dup(MPI_Comm comm, MPI_Comm *out)
{
    mpi_objects++;
    return PMPI_Comm_dup(comm, out);
}

int MPI_Comm_free(MPI_Comm *comm)
{
    mpi_objects--;
    return PMPI_Comm_free(comm);
}

int MPI_Type_commit(MPI_Datatype *type)
{
    mpi_objects++;
    return PMPI_Type_commit(type);
}

int MPI_Type_free(MPI_Datatype *type)
{
    mpi_objects--;
    return PMPI_Type_free(type);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
