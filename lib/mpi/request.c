/* Starting a request, advancing it, waiting for it and releasing it. */
#include "base/wait.h"
#include "mpi/transfer.h"

static void release_memory(tdict_mpi_request *self)
{
    tdi_endpoint_close(&self->endpoint);
    tdi_storage_drop(TDI_TAKE(self->scratch), 1);
}

/* MPI may yet touch the memory of a request that has messages out, so that is never freed. */
static bool has_messages_out(const tdict_mpi_request *self)
{
    for (int i = 0; i < MESSAGES; i++)
        if (self->messages[i] != MPI_REQUEST_NULL)
            return true;
    return false;
}

static void destroy(tdict_mpi_request *self)
{
    if (has_messages_out(self) && tdi_mpi_is_live(self->mpi))
        return;
    release_memory(self);
    tdict_release(self->td);
    free(self);
}

static tdict_status test(tdict_mpi_request *self, int *done)
{
    if (self->awaited == MESSAGES)
        return TDI_MPI(MPI_Testall, MESSAGES, self->messages, done, MPI_STATUSES_IGNORE);
    MPI_Status met;
    tdict_status status = TDI_MPI(MPI_Test, &self->messages[self->awaited], done, &met);
    if (status || !*done || self->awaited != NOTICE)
        return status;
    int cancelled;
    TDI_TRY(TDI_MPI(MPI_Test_cancelled, &met, &cancelled));
    self->envelope = (tdict_mpi_envelope){met.MPI_SOURCE, met.MPI_TAG};
    self->step = cancelled ? tdi_end_transfer : self->step;
    return TDICT_OK;
}

static void fail_if(tdict_mpi_request *self, tdict_status mpi_status)
{
    tdi_note_failure(self, mpi_status);
    if (mpi_status)
        self->step = NULL;
}

static void advance(tdict_mpi_request *self)
{
    for (int done = true; self->step && done;) {
        fail_if(self, test(self, &done));
        if (self->step && done)
            fail_if(self, self->step(self));
    }
}

void tdi_advance_requests(tdict_mpi *mpi)
{
    for (tdict_mpi_request **link = &mpi->requests; *link;) {
        tdict_mpi_request *self = *link;
        advance(self);
        if (self->step) {
            link = &self->next;
            continue;
        }
        *link = self->next;
        if (self->released)
            destroy(self);
        else if (!has_messages_out(self))
            release_memory(self);
    }
}

void tdi_abandon_requests(tdict_mpi *mpi)
{
    if (tdi_mpi_is_live(mpi))
        tdi_advance_requests(mpi);
    while (mpi->requests) {
        tdict_mpi_request *self = mpi->requests;
        mpi->requests = self->next;
        destroy(self);
    }
}

static tdict_status check_envelope(const tdict_mpi *mpi, tdict_mpi_envelope to, bool sends)
{
    TDI_TRY(tdi_mpi_check(mpi));
    if (sends || to.rank != MPI_ANY_SOURCE)
        TDI_TRY(tdi_check_rank(mpi, to.rank));
    if ((sends || to.tag != MPI_ANY_TAG) && (to.tag < 0 || to.tag > mpi->largest_tag))
        return tdi_fail(TDICT_E_ARG, "tag %d is not between 0 and %d", to.tag, mpi->largest_tag);
    return TDICT_OK;
}

typedef enum purpose { TO_SEND, TO_RECEIVE, TO_CLONE } purpose;

static tdict_status start(tdict_mpi *mpi, purpose what, const tdict *td, tdict_mpi_envelope to,
                          tdict_mpi_request **out)
{
    TDI_TRY(check_envelope(mpi, to, what == TO_SEND));
    tdict_mpi_request *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    *self = (tdict_mpi_request){
        .mpi = mpi,
        .next = mpi->requests,
        .messages = {MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL},
        .envelope = to,
        .td = td ? tdict_retain((tdict *)td) : NULL,
        .endpoint = {.mpi = mpi, .dicts = td ? &self->td : NULL, .count = 1},
    };
    if (what == TO_RECEIVE && !td)
        tdi_note_failure(self, tdi_missing("td"));
    fail_if(self, what == TO_SEND ? tdi_start_sending(self) : tdi_start_receiving(self));
    mpi->refs++;
    *out = mpi->requests = self;
    return TDICT_OK;
}

tdict_status tdict_mpi_send_async(tdict_mpi *mpi, const tdict *td, int rank, int tag,
                                  tdict_mpi_request **out)
{
    TDI_RESULT(out);
    return start(mpi, TO_SEND, td, (tdict_mpi_envelope){rank, tag}, out);
}

tdict_status tdict_mpi_receive_async_(tdict_mpi *mpi, tdict *td, int rank, int tag,
                                      tdict_mpi_request **out)
{
    TDI_RESULT(out);
    return start(mpi, TO_RECEIVE, td, (tdict_mpi_envelope){rank, tag}, out);
}

/* With no waiter, nothing ends the wait: a blocking call has no request to come back to. */
static tdict_status await(tdict_mpi_request *self, tdi_waiter *waiter, tdict_mpi_envelope *envelope)
{
    for (int64_t unused; tdi_advance_requests(self->mpi), self->step;)
        if (waiter)
            TDI_TRY(tdi_waiting_for(tdi_waiter_check(waiter, &unused), "another rank"));
    if (envelope)
        *envelope = self->envelope;
    if (self->outcome.status)
        return tdi_fail((tdict_status)self->outcome.status, "%s", self->outcome.reason);
    return TDICT_OK;
}

tdict_status tdict_mpi_wait(tdict_mpi_request *request, double timeout,
                            tdict_mpi_envelope *envelope)
{
    TDI_REQUIRE(request);
    TDI_TRY(tdi_mpi_check(request->mpi));
    return await(request, TDI_WAITER(timeout), envelope);
}

static bool is_listed(const tdict_mpi_request *self)
{
    const tdict_mpi_request *listed = self->mpi->requests;
    while (listed && listed != self)
        listed = listed->next;
    return listed;
}

void tdict_mpi_request_release(tdict_mpi_request *request)
{
    if (!request)
        return;
    tdict_mpi *mpi = request->mpi;
    /* This has no effect if a send has matched already. The next advance completes it either way.
     */
    if (tdi_awaits_notice(request) && tdi_mpi_is_live(mpi))
        MPI_Cancel(&request->messages[NOTICE]);
    request->released = true;
    if (!is_listed(request))
        destroy(request);
    tdict_mpi_release(mpi);
}

static void release_at(tdict_mpi_request **request)
{
    tdict_mpi_request_release(*request);
}

#define AUTO_REQUEST TDI_CLEANUP(release_at)

tdict_status tdict_mpi_send(tdict_mpi *mpi, const tdict *td, int rank, int tag)
{
    AUTO_REQUEST tdict_mpi_request *request = NULL;
    TDI_TRY(tdict_mpi_send_async(mpi, td, rank, tag, &request));
    return await(request, NULL, NULL);
}

tdict_status tdict_mpi_receive_(tdict_mpi *mpi, tdict *td, int rank, int tag,
                                tdict_mpi_envelope *envelope)
{
    AUTO_REQUEST tdict_mpi_request *request = NULL;
    TDI_TRY(tdict_mpi_receive_async_(mpi, td, rank, tag, &request));
    return await(request, NULL, envelope);
}

tdict_status tdict_mpi_receive(tdict_mpi *mpi, int rank, int tag, const tdict_place *place,
                               tdict **out, tdict_mpi_envelope *envelope)
{
    AUTO_REQUEST tdict_mpi_request *request = NULL;
    if (out)
        *out = NULL;
    TDI_TRY(start(mpi, TO_CLONE, NULL, (tdict_mpi_envelope){rank, tag}, &request));
    request->place = place;
    if (!out)
        tdi_note_failure(request, tdi_missing("out"));
    TDI_TRY(await(request, NULL, envelope));
    if (out)
        *out = TDI_TAKE(request->td);
    return TDICT_OK;
}
