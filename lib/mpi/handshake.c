/* How the ranks of a collective call come to agree before any values move.
 *
 * Each opens its endpoints in its own layout, in the hope that all have the same, and one exchange
 * of headers shows whether they do. If not, they take the layout of a leader, fetch its structure
 * if any lacks it, and open again. Whatever fails on one rank is carried to the next exchange, so
 * none leaves while another waits for it. */
#include "mpi/communicator.h"

#include <stdio.h>

static const char *call_name(const tdi_mpi_header *header, char room[static 64])
{
    static const char *const calls[] = {"broadcast",  "scatter", "gather", "all_gather",
                                        "all_reduce", "publish", "extend", "optimizer_step"};
    static const char *const reductions[] = {"sum", "mean", "min", "max"};
    if (header->call == TDI_ALL_GATHER || header->call == TDI_OPTIMIZER_STEP)
        return calls[header->call];
    if (header->call == TDI_ALL_REDUCE)
        snprintf(room, 64, "all_reduce for the %s", reductions[header->reduction]);
    else
        snprintf(room, 64, "%s with root %d", calls[header->call], header->root);
    return room;
}

/* Without blocking, as another rank may need one of our requests to finish before it reaches this
 * call. */
static tdict_status exchange(tdict_mpi *mpi, const tdi_mpi_header *header)
{
    MPI_Request request;
    TDI_TRY(TDI_MPI(MPI_Iallgather, header, sizeof *header, MPI_BYTE, mpi->headers, sizeof *header,
                    MPI_BYTE, mpi->comm, &request));
    for (int done = 0; !done;) {
        tdi_advance_requests(mpi);
        TDI_TRY(TDI_MPI(MPI_Test, &request, &done, MPI_STATUS_IGNORE));
    }
    return TDICT_OK;
}

tdict_status tdi_handshake(tdict_mpi *mpi, tdi_mpi_header header, tdict_status status)
{
    char reason[TDI_REASON_BYTES], theirs[64], first[64];
    header.status = status;
    if (status)
        snprintf(reason, sizeof reason, "%s", tdict_last_error());
    TDI_TRY(exchange(mpi, &header));
    const tdi_mpi_header *all = mpi->headers;
    for (int rank = 0; rank < mpi->size; rank++) {
        if (!all[rank].status)
            continue;
        TDI_TRY(TDI_MPI(MPI_Bcast, reason, sizeof reason, MPI_CHAR, rank, mpi->comm));
        return tdi_fail((tdict_status)all[rank].status, "rank %d: %s", rank, reason);
    }
    for (int rank = 1; rank < mpi->size; rank++)
        if (all[rank].call != all->call || all[rank].root != all->root ||
            all[rank].reduction != all->reduction)
            return tdi_fail(TDICT_E_ARG, "rank %d called %s, where rank 0 called %s", rank,
                            call_name(&all[rank], theirs), call_name(all, first));
    return status;
}

static tdict_status handshake_with(tdi_collective *self, const tdi_layout *layout,
                                   tdict_status status)
{
    tdi_mpi_header header = self->header;
    if (layout) {
        header.fingerprint = layout->fingerprint;
        header.structure_bytes = (int64_t)layout->structure.size;
        header.room = layout->room;
    }
    return tdi_handshake(self->mpi, header, status);
}

bool tdi_all_have_layout(const tdict_mpi *mpi, uint64_t fingerprint)
{
    for (int rank = 0; rank < mpi->size; rank++)
        if (mpi->headers[rank].fingerprint != fingerprint)
            return false;
    return fingerprint;
}

static tdict_status open_the_rest(tdi_collective *self, tdi_layout *layout, int owner)
{
    self->layout = layout;
    if (self->part.count && !self->part.layout)
        TDI_TRY(tdi_endpoint_open(&self->part, layout, owner));
    if (self->whole.count && !self->whole.layout)
        TDI_TRY(tdi_endpoint_open(&self->whole, layout, owner));
    return self->get_ready ? self->get_ready(self) : TDICT_OK;
}

static tdict_status open_in_own_layout(tdi_collective *self)
{
    tdi_endpoint *first = self->whole.role & TDI_SENDS ? &self->whole : &self->part;
    if (!first->dicts)
        return TDICT_OK;
    TDI_TRY(tdi_endpoint_open_own(first));
    return open_the_rest(self, first->layout, self->mpi->rank);
}

static int find_leader(const tdi_collective *self)
{
    int leader = self->root_leads ? self->header.root : 0;
    while (leader < self->mpi->size - 1 && !self->mpi->headers[leader].fingerprint)
        leader++;
    return leader;
}

/* Where all send, the leader's layout must have room for everyone's non-tensor values. */
static tdict_status widen(tdi_collective *self, int leader, tdi_layout **layout)
{
    tdi_text_room room = {0};
    for (int rank = 0; rank < self->mpi->size; rank++)
        tdi_text_room_widen(&room, self->mpi->headers[rank].room);
    if (!room.cells.width)
        return TDICT_OK;
    tdict_status status = TDICT_OK;
    if (self->mpi->rank == leader) {
        tdi_layout_release(TDI_TAKE(*layout));
        status = tdi_find_layout(self->mpi, self->part.dicts[0], room, layout);
    }
    return handshake_with(self, *layout, status);
}

/* Give every rank the layout in the leader's last header. On entry only the leader has `*layout`. A
 * failure to decode it goes in `learned`, as the other ranks do not know of that yet. */
static tdict_status fetch(tdi_collective *self, int leader, tdi_layout **layout,
                          tdict_status *learned)
{
    tdict_mpi *mpi = self->mpi;
    tdi_mpi_header wanted = mpi->headers[leader];
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    if (!*layout)
        *layout = tdi_known_layout(mpi, wanted.fingerprint);
    TDI_TRY(handshake_with(
        self, *layout, *layout ? TDICT_OK : tdi_heap_new(wanted.structure_bytes, false, &copy)));
    if (tdi_all_have_layout(mpi, wanted.fingerprint))
        return TDICT_OK;
    /* Those that have it receive the same bytes over it. */
    TDI_TRY(TDI_MPI(MPI_Bcast, *layout ? (*layout)->structure.data : copy->base,
                    (int)wanted.structure_bytes, MPI_BYTE, leader, mpi->comm));
    if (!*layout)
        *learned = tdi_learn_layout(mpi, copy, wanted.structure_bytes, layout);
    return TDICT_OK;
}

static void close_unless_in(tdi_endpoint *endpoint, const tdi_layout *layout)
{
    if (endpoint->layout != layout)
        tdi_endpoint_close(endpoint);
}

static tdict_status follow_leader(tdi_collective *self)
{
    int leader = find_leader(self);
    if (!self->mpi->headers[leader].fingerprint)
        return tdi_fail(TDICT_E_ARG, "no rank has given a dict");
    TDI_AUTO_LAYOUT tdi_layout *layout =
        self->mpi->rank == leader ? tdi_layout_retain(self->layout) : NULL;
    tdict_status status = TDICT_OK;
    if (!self->root_leads)
        TDI_TRY(widen(self, leader, &layout));
    TDI_TRY(fetch(self, leader, &layout, &status));
    close_unless_in(&self->part, layout);
    close_unless_in(&self->whole, layout);
    return handshake_with(self, NULL, status ? status : open_the_rest(self, layout, leader));
}

tdict_status tdi_collective_open(tdi_collective *self, tdict_status status)
{
    self->part.mpi = self->whole.mpi = self->mpi;
    if (!status)
        status = open_in_own_layout(self);
    TDI_TRY(handshake_with(self, self->layout, status));
    for (int rank = 0; rank < self->mpi->size; rank++)
        self->anyone_clones |= self->mpi->headers[rank].clones;
    return self->layout && tdi_all_have_layout(self->mpi, self->layout->fingerprint)
               ? TDICT_OK
               : follow_leader(self);
}

void tdi_collective_close(tdi_collective *self)
{
    tdi_endpoint_close(&self->part);
    tdi_endpoint_close(&self->whole);
}
