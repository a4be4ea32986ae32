/* From one rank to another.
 *
 *     sender                               receiver
 *     notice, image      ------------>     reads the notice
 *                        <------------     "what structure?"    only if the layout is new to it
 *     structure          ------------>     checks its dict, and only then takes the image
 *                        <------------     reply
 *
 * The image is posted with the notice, so it costs no round trip. A sender that has failed posts
 * its reason in the image's place. Only the notice has the caller's tag; the rest go by its
 * transfer id, so transfers do not hold each other up. */
#include "mpi/transfer.h"

#include <stdio.h>
#include <string.h>

static void then(tdict_mpi_request *self, int awaited, step_fn *step)
{
    self->awaited = awaited;
    self->step = step;
}

void tdi_note_failure(tdict_mpi_request *self, tdict_status status)
{
    if (!status || self->outcome.status)
        return;
    self->outcome.status = status;
    snprintf(self->outcome.reason, sizeof self->outcome.reason, "rank %d: %s", self->mpi->rank,
             tdict_last_error());
}

static int tag_of(const tdict_mpi_request *self, int message)
{
    return self->notice.transfer_id * MESSAGES + message;
}

/* Structures and replies are counted in bytes, and images in lines. */
static tdict_status post(tdict_mpi_request *self, bool sends, int message, void *data,
                         int64_t bytes)
{
    tdict_mpi *mpi = self->mpi;
    MPI_Datatype type = message == IMAGE ? mpi->line : MPI_BYTE;
    int count = message == IMAGE ? tdi_lines(bytes) : (int)bytes;
    int rank = self->envelope.rank, tag = tag_of(self, message);
    MPI_Request *request = &self->messages[message];
    return sends ? TDI_MPI(MPI_Isend, data, count, type, rank, tag, mpi->transfer_comm, request)
                 : TDI_MPI(MPI_Irecv, data, count, type, rank, tag, mpi->transfer_comm, request);
}

tdict_status tdi_end_transfer(tdict_mpi_request *self)
{
    self->step = NULL;
    return TDICT_OK;
}

/* The sender's steps. */

static tdict_status read_reply(tdict_mpi_request *self);

static tdict_status await_reply(tdict_mpi_request *self)
{
    then(self, REPLY, read_reply);
    return post(self, false, REPLY, &self->reply, sizeof self->reply);
}

static tdict_status read_reply(tdict_mpi_request *self)
{
    if (self->reply.wants_structure) {
        const tdi_buffer *structure = &self->endpoint.layout->structure;
        TDI_TRY(post(self, true, STRUCTURE, structure->data, (int64_t)structure->size));
        return await_reply(self);
    }
    if (self->reply.status)
        self->outcome = self->reply;
    then(self, MESSAGES, tdi_end_transfer);
    return TDICT_OK;
}

tdict_status tdi_start_sending(tdict_mpi_request *self)
{
    tdict_mpi *mpi = self->mpi;
    self->endpoint.role = TDI_SENDS;
    tdi_note_failure(self, self->td ? tdi_endpoint_open_own(&self->endpoint) : tdi_missing("td"));
    bool failed = self->outcome.status;
    const tdi_layout *layout = self->endpoint.layout;
    self->notice = failed
                       ? (notice){self->outcome.status, .image_bytes = sizeof self->outcome.reason}
                       : (notice){.fingerprint = layout->fingerprint,
                                  .image_bytes = layout->bytes,
                                  .structure_bytes = (int64_t)layout->structure.size};
    self->notice.transfer_id = mpi->next_transfer_id;
    mpi->next_transfer_id = (mpi->next_transfer_id + 1) % (mpi->largest_tag / MESSAGES);
    TDI_TRY(TDI_MPI(MPI_Isend, &self->notice, sizeof self->notice, MPI_BYTE, self->envelope.rank,
                    self->envelope.tag, mpi->comm, &self->messages[NOTICE]));
    TDI_TRY(post(self, true, IMAGE, failed ? self->outcome.reason : self->endpoint.images,
                 self->notice.image_bytes));
    if (!failed)
        return await_reply(self);
    then(self, MESSAGES, tdi_end_transfer);
    return TDICT_OK;
}

/* The receiver's steps. */

static tdict_status send_reply(tdict_mpi_request *self)
{
    if (!self->outcome.status)
        tdi_note_failure(self, self->td
                                   ? tdi_endpoint_deliver(&self->endpoint)
                                   : tdi_endpoint_clone(&self->endpoint, self->place, &self->td));
    then(self, MESSAGES, tdi_end_transfer);
    return post(self, true, REPLY, &self->outcome,
                (int64_t)(offsetof(transfer_reply, reason) + strlen(self->outcome.reason) + 1));
}

/* Discard the image by receiving all its lines at one address. The standard does not provide for
 * that; but given a buffer that is too short, Open MPI writes past its end. */
static tdict_status drain_image(tdict_mpi_request *self)
{
    MPI_Datatype overlapping;
    TDI_TRY(TDI_MPI(MPI_Type_create_resized, self->mpi->line, 0, 0, &overlapping));
    tdict_status status = TDI_MPI(MPI_Type_commit, &overlapping);
    if (!status)
        status = TDI_MPI(MPI_Irecv, self->reply.reason, tdi_lines(self->notice.image_bytes),
                         overlapping, self->envelope.rank, tag_of(self, IMAGE),
                         self->mpi->transfer_comm, &self->messages[IMAGE]);
    MPI_Type_free(&overlapping);
    return status;
}

/* A message cannot be withdrawn, so a refused one is received too, or for want of memory drained.
 */
static tdict_status take_image(tdict_mpi_request *self, tdi_layout *layout)
{
    int64_t bytes = self->notice.image_bytes;
    if (!self->outcome.status)
        tdi_note_failure(self, tdi_endpoint_open(&self->endpoint, layout, self->envelope.rank));
    then(self, IMAGE, send_reply);
    if (!self->outcome.status)
        return post(self, false, IMAGE, self->endpoint.images, bytes);
    tdi_storage_drop(TDI_TAKE(self->scratch), 1);
    if (tdi_heap_new(bytes, false, &self->scratch))
        return drain_image(self);
    return post(self, false, IMAGE, self->scratch->base, bytes);
}

static tdict_status read_structure(tdict_mpi_request *self)
{
    TDI_AUTO_LAYOUT tdi_layout *layout = NULL;
    TDI_TRY(TDI_MPI(MPI_Wait, &self->messages[REPLY], MPI_STATUS_IGNORE)); /* it was answered */
    tdi_note_failure(
        self, tdi_learn_layout(self->mpi, self->scratch, self->notice.structure_bytes, &layout));
    return take_image(self, layout);
}

static tdict_status ask_for_structure(tdict_mpi_request *self)
{
    tdi_note_failure(self, tdi_heap_new(self->notice.structure_bytes, false, &self->scratch));
    if (self->outcome.status)
        return take_image(self, NULL);
    self->reply.wants_structure = true;
    then(self, STRUCTURE, read_structure);
    TDI_TRY(post(self, false, STRUCTURE, self->scratch->base, self->notice.structure_bytes));
    return post(self, true, REPLY, &self->reply, offsetof(transfer_reply, reason));
}

static tdict_status read_notice(tdict_mpi_request *self)
{
    if (self->notice.status) {
        self->outcome.status = self->notice.status;
        then(self, MESSAGES, tdi_end_transfer);
        return post(self, false, IMAGE, self->outcome.reason, sizeof self->outcome.reason);
    }
    TDI_AUTO_LAYOUT tdi_layout *layout = tdi_known_layout(self->mpi, self->notice.fingerprint);
    if (!layout && self->td && !self->outcome.status) {
        /* The likeliest layout is that of our own dict. */
        tdi_note_failure(self, tdi_find_layout(self->mpi, self->td, (tdi_text_room){0}, &layout));
        if (layout && layout->fingerprint != self->notice.fingerprint)
            tdi_layout_release(TDI_TAKE(layout));
    }
    return layout || self->outcome.status ? take_image(self, layout) : ask_for_structure(self);
}

tdict_status tdi_start_receiving(tdict_mpi_request *self)
{
    self->endpoint.role = TDI_RECEIVES;
    then(self, NOTICE, read_notice);
    return TDI_MPI(MPI_Irecv, &self->notice, sizeof self->notice, MPI_BYTE, self->envelope.rank,
                   self->envelope.tag, self->mpi->comm, &self->messages[NOTICE]);
}

bool tdi_awaits_notice(const tdict_mpi_request *self)
{
    return self->step == read_notice;
}
