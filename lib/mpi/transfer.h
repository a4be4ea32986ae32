/* The state of one transfer. transfer.c has its steps, and request.c takes them. */
#ifndef TDI_MPI_TRANSFER_H
#define TDI_MPI_TRANSFER_H

#include "mpi/communicator.h"

enum { NOTICE, IMAGE, STRUCTURE, REPLY, MESSAGES };

typedef struct notice {
    int32_t status, transfer_id;
    uint64_t fingerprint;
    int64_t image_bytes, structure_bytes;
} notice;

typedef struct transfer_reply {
    int32_t status;
    int32_t wants_structure;
    char reason[TDI_ROUND_UP(TDI_REASON_BYTES, TDI_ALIGNMENT)];
} transfer_reply;

typedef tdict_status step_fn(tdict_mpi_request *self);

struct tdict_mpi_request {
    tdict_mpi *mpi;
    tdict_mpi_request *next;
    bool released;
    /* To be taken when the message `awaited`, or with MESSAGES all of them, is done. NULL at the
     * end. */
    step_fn *step;
    int awaited;
    MPI_Request messages[MESSAGES];
    tdict_mpi_envelope envelope;

    tdict *td;
    const tdict_place *place; /* for a receive that makes `td` */
    tdi_endpoint endpoint;
    tdi_storage *scratch; /* for a structure, or an image that is refused */
    notice notice;
    transfer_reply reply;   /* as a sender receives it */
    transfer_reply outcome; /* the first failure */
};

/* These post the first messages, and choose the first step. */
tdict_status tdi_start_sending(tdict_mpi_request *self);
tdict_status tdi_start_receiving(tdict_mpi_request *self);

/* Keep the first failure, with this thread's message, as the outcome. */
void tdi_note_failure(tdict_mpi_request *self, tdict_status status);

/* Whether it is a receive that no send has matched. */
bool tdi_awaits_notice(const tdict_mpi_request *self);

/* The last step. */
tdict_status tdi_end_transfer(tdict_mpi_request *self);

#endif
