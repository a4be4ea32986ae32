/* Broadcast, scatter and gather, between dicts and into boards and replay buffers. */
#include "ipc/board.h"
#include "mpi/communicator.h"
#include "replay/write.h"

#include <inttypes.h>
#include <string.h>

/* The new dict that a call is to make, if any. */
typedef struct result {
    const tdict_place *place;
    tdict **out;
} result;

static tdi_endpoint endpoint_of(tdict *const *td, unsigned role)
{
    return (tdi_endpoint){.role = role, .dicts = td, .count = 1};
}

static tdict_status endpoint_of_whole(tdi_collective *call, const tdict *whole, unsigned role,
                                      tdict_list **rows)
{
    if (!whole)
        return tdi_missing("whole");
    tdict_shape batch = tdict_batch_size(whole);
    if (!batch.rank || batch.dims[0] != call->mpi->size)
        return tdi_fail(TDICT_E_SHAPE,
                        "the whole has %" PRId64 " rows along batch dim 0, and needs one for each "
                        "of %d ranks",
                        batch.rank ? batch.dims[0] : 0, call->mpi->size);
    TDI_TRY(tdict_unbind(whole, 0, rows));
    call->whole = (tdi_endpoint){.role = role | TDI_WHOLE,
                                 .dicts = tdict_list_items(*rows),
                                 .count = tdict_list_size(*rows)};
    return TDICT_OK;
}

/* Two failures can show only after the transfer: non-tensor values that do not fit, and a new dict
 * that cannot be made. If either is possible on any rank, a last handshake shares the result. */
static tdict_status finish(tdi_collective *call, const result *wanted)
{
    tdict_status status = tdi_endpoint_deliver(&call->part);
    if (!status)
        status = tdi_endpoint_deliver(&call->whole);
    if (!status && wanted)
        status = tdi_endpoint_clone(&call->part, wanted->place, wanted->out);
    if (call->layout->room.cells.width || call->anyone_clones)
        status = tdi_handshake(call->mpi, call->header, status);
    if (status && wanted)
        tdict_release(TDI_TAKE(*wanted->out));
    return status;
}

static tdict_status check_rooted(const tdict_mpi *mpi, int root, const result *wanted)
{
    if (wanted && !wanted->out)
        return tdi_missing("out");
    return tdi_check_rank(mpi, root);
}

static tdict_status broadcast(tdict_mpi *mpi, tdi_mpi_header header, tdict *td,
                              const result *wanted, tdict_status status)
{
    bool is_root = mpi->rank == header.root;
    header.clones = wanted != NULL;
    TDI_COLLECTIVE(
        call, mpi, header, .root_leads = true,
        .part = endpoint_of(is_root || !wanted ? &td : NULL, is_root ? TDI_SENDS : TDI_RECEIVES));
    if (!status && call.part.dicts && !td)
        status = tdi_missing("td");
    TDI_TRY(tdi_collective_open(&call, status));
    TDI_TRY(TDI_MPI(MPI_Bcast, call.part.images, tdi_lines(call.layout->bytes), mpi->line,
                    header.root, mpi->comm));
    return finish(&call, wanted);
}

tdict_status tdict_mpi_broadcast_(tdict_mpi *mpi, tdict *td, int root)
{
    TDI_TRY(tdi_mpi_check(mpi));
    return broadcast(mpi, (tdi_mpi_header){.call = TDI_BROADCAST, .root = root}, td, NULL,
                     check_rooted(mpi, root, NULL));
}

tdict_status tdict_mpi_broadcast(tdict_mpi *mpi, const tdict *td, int root,
                                 const tdict_place *place, tdict **out)
{
    const result wanted = {place, out};
    if (out)
        *out = NULL;
    TDI_TRY(tdi_mpi_check(mpi));
    return broadcast(mpi, (tdi_mpi_header){.call = TDI_BROADCAST, .root = root}, (tdict *)td,
                     &wanted, check_rooted(mpi, root, &wanted));
}

tdict_status tdict_mpi_publish(tdict_mpi *mpi, tdict_board *board, const tdict *td, int root)
{
    TDI_TRY(tdi_mpi_check(mpi));
    bool is_root = mpi->rank == root;
    tdi_board_write write = {0};
    tdict_status status = check_rooted(mpi, root, NULL);
    if (!status && (!board || (is_root && !td)))
        status = tdi_missing(board ? "td" : "board");
    if (!status)
        status = tdi_board_begin(board, is_root ? td : NULL, &write);
    status =
        broadcast(mpi, (tdi_mpi_header){.call = TDI_PUBLISH, .root = root}, write.td, NULL, status);
    return tdi_board_end(&write, status);
}

/* A rank's own image is moved with memmove(), since the part may well be a view of the whole. */
static void move_image(char *to, const char *from, const tdi_layout *layout)
{
    if (to != from)
        memmove(to, from, (size_t)layout->bytes);
}

static tdict_status scatter(tdict_mpi *mpi, tdict *part, const tdict *whole, int root,
                            const result *wanted)
{
    TDI_TRY(tdi_mpi_check(mpi));
    bool is_root = mpi->rank == root;
    TDI_AUTO_LIST tdict_list *rows = NULL;
    TDI_COLLECTIVE(call, mpi, {.call = TDI_SCATTER, .root = root, .clones = wanted != NULL},
                   .root_leads = true, .part = endpoint_of(wanted ? NULL : &part, TDI_RECEIVES));
    tdict_status status = !wanted && !part ? tdi_missing("part") : check_rooted(mpi, root, wanted);
    if (!status && is_root)
        status = endpoint_of_whole(&call, whole, TDI_SENDS, &rows);
    TDI_TRY(tdi_collective_open(&call, status));
    int lines = tdi_lines(call.layout->bytes);
    TDI_TRY(TDI_MPI(MPI_Scatter, call.whole.images, lines, mpi->line,
                    is_root ? MPI_IN_PLACE : call.part.images, lines, mpi->line, root, mpi->comm));
    if (is_root)
        move_image(call.part.images, tdi_endpoint_image(&call.whole, root), call.layout);
    return finish(&call, wanted);
}

tdict_status tdict_mpi_scatter_(tdict_mpi *mpi, tdict *part, const tdict *whole, int root)
{
    return scatter(mpi, part, whole, root, NULL);
}

tdict_status tdict_mpi_scatter(tdict_mpi *mpi, const tdict *whole, int root,
                               const tdict_place *place, tdict **out)
{
    if (out)
        *out = NULL;
    return scatter(mpi, NULL, whole, root, &(result){place, out});
}

static tdict_status gather_images(tdi_collective *call, tdict_status status)
{
    tdict_mpi *mpi = call->mpi;
    TDI_TRY(tdi_collective_open(call, status));
    int lines = tdi_lines(call->layout->bytes);
    if (call->whole.count && call->part.count)
        move_image(tdi_endpoint_image(&call->whole, mpi->rank), call->part.images, call->layout);
    if (call->header.call == TDI_ALL_GATHER)
        return TDI_MPI(MPI_Allgather, MPI_IN_PLACE, lines, mpi->line, call->whole.images, lines,
                       mpi->line, mpi->comm);
    return TDI_MPI(MPI_Gather, call->whole.count ? MPI_IN_PLACE : call->part.images, lines,
                   mpi->line, call->whole.images, lines, mpi->line, call->header.root, mpi->comm);
}

static tdict_status gather(tdict_mpi *mpi, tdi_mpi_header header, tdict *whole, tdict *part)
{
    TDI_TRY(tdi_mpi_check(mpi));
    TDI_AUTO_LIST tdict_list *rows = NULL;
    TDI_COLLECTIVE(call, mpi, header, .part = endpoint_of(&part, TDI_SENDS));
    tdict_status status = part ? tdi_check_rank(mpi, header.root) : tdi_missing("part");
    if (!status && (header.call == TDI_ALL_GATHER || mpi->rank == header.root))
        status = endpoint_of_whole(&call, whole, TDI_RECEIVES, &rows);
    TDI_TRY(gather_images(&call, status));
    return finish(&call, NULL);
}

tdict_status tdict_mpi_gather_(tdict_mpi *mpi, tdict *whole, const tdict *part, int root)
{
    return gather(mpi, (tdi_mpi_header){.call = TDI_GATHER, .root = root}, whole, (tdict *)part);
}

tdict_status tdict_mpi_all_gather_(tdict_mpi *mpi, tdict *whole, const tdict *part)
{
    return gather(mpi, (tdi_mpi_header){.call = TDI_ALL_GATHER}, whole, (tdict *)part);
}

static const tdict *gathered_rows(const tdi_collective *call, int rank)
{
    return tdi_layout_over(call->layout, tdi_endpoint_image(&call->whole, rank));
}

static tdict_status check_buffer(tdi_collective *call)
{
    /* The values of non-tensor entries have yet to come, and must read as null until then. */
    if (call->layout->room.cells.width)
        memset(call->whole.images, 0, (size_t)call->layout->bytes);
    return tdi_replay_check_rows(call->context, gathered_rows(call, 0));
}

/* The rows wait in a buffer of ours, as the ring's positions must not be held for the network. */
static tdict_status add_rows(const tdi_collective *call, double timeout)
{
    for (int rank = 0; rank < call->mpi->size; rank++)
        if (rank != call->mpi->rank || call->part.count)
            TDI_TRY(tdi_replay_check_values(call->context, gathered_rows(call, rank)));
    for (int rank = 0; rank < call->mpi->size; rank++) {
        const tdict *rows = gathered_rows(call, rank);
        if (rank != call->mpi->rank)
            TDI_TRY(tdict_replay_extend_from(call->context, rows, call->mpi->processes[rank],
                                             timeout, NULL));
        else if (call->part.count)
            TDI_TRY(tdict_replay_extend(call->context, rows, timeout, NULL));
    }
    return TDICT_OK;
}

tdict_status tdict_mpi_extend(tdict_mpi *mpi, tdict_replay *replay, const tdict *rows, int root,
                              double timeout)
{
    TDI_TRY(tdi_mpi_check(mpi));
    bool is_root = mpi->rank == root;
    TDI_COLLECTIVE(call, mpi, {.call = TDI_EXTEND, .root = root}, .context = replay);
    tdict_status status = tdi_check_rank(mpi, root);
    if (!status && (is_root ? !replay : !rows))
        status = tdi_missing(is_root ? "replay" : "rows");
    if (!status && !rows && mpi->size == 1)
        return TDICT_OK;
    if (rows)
        call.part = endpoint_of((tdict *const *)&rows, TDI_SENDS);
    if (is_root) {
        call.whole = (tdi_endpoint){.role = TDI_RECEIVES, .count = (size_t)mpi->size};
        call.get_ready = check_buffer;
    }
    TDI_TRY(gather_images(&call, status));
    return tdi_handshake(mpi, call.header, is_root ? add_rows(&call, timeout) : TDICT_OK);
}
