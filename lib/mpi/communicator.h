/* The handle, and what libtdict-mpi's files share. */
#ifndef TDI_MPI_COMMUNICATOR_H
#define TDI_MPI_COMMUNICATOR_H

#include "ipc/layout.h"

#include <tdict/mpi.h>

enum { TDI_KEPT_LAYOUTS = 32, TDI_KEPT_BUFFERS = 4, TDI_REASON_BYTES = 2600 };

/* What a rank tells the others before any values move. */
typedef struct tdi_mpi_header {
    int32_t status;
    int32_t root;
    int16_t call, reduction;
    int32_t clones; /* it is to make a new dict */
    /* Its layout; a fingerprint of 0 if it has none. */
    uint64_t fingerprint;
    int64_t structure_bytes;
    tdi_text_room room;
} tdi_mpi_header;

struct tdict_mpi {
    size_t refs;
    int rank, size, largest_tag;
    MPI_Comm comm; /* collectives, and the first message of a transfer, under the caller's tag */
    MPI_Comm transfer_comm;  /* the rest of a transfer, under tags of our own */
    MPI_Datatype line;       /* TDI_ALIGNMENT bytes: the unit of images, as counts are ints */
    tdi_mpi_header *headers; /* everyone's, from the last handshake */
    /* For each rank, a number that is the same in every handle: its rank in our world, if any. */
    int64_t *processes;

    tdi_layout *layouts[TDI_KEPT_LAYOUTS]; /* the last used comes first */
    tdi_storage *buffers[TDI_KEPT_BUFFERS];
    tdict_mpi_request *requests; /* those under way */
    int next_transfer_id;
};

/* communicator.c */

void tdi_mpi_failed(int code, const char *call);
#define TDI_MPI(function, ...)                                                                     \
    __extension__({                                                                                \
        int code_ = function(__VA_ARGS__);                                                         \
        code_ == MPI_SUCCESS ? TDICT_OK : (tdi_mpi_failed(code_, #function), TDICT_E_MPI);         \
    })

/* Whether this process can use MPI through the handle, which may be NULL. */
bool tdi_mpi_is_live(const tdict_mpi *mpi);
tdict_status tdi_mpi_check(const tdict_mpi *mpi);
tdict_status tdi_check_rank(const tdict_mpi *mpi, int rank);

#define tdi_missing(name) tdi_fail(TDICT_E_ARG, "'%s' is NULL", name)

/* endpoint.c */

/* The layout of `td`, from those kept if it is among them. */
tdict_status tdi_find_layout(tdict_mpi *mpi, const tdict *td, tdi_text_room room, tdi_layout **out);

/* A new reference, or NULL. */
tdi_layout *tdi_known_layout(tdict_mpi *mpi, uint64_t fingerprint);
tdict_status tdi_learn_layout(tdict_mpi *mpi, const tdi_storage *structure, int64_t bytes,
                              tdi_layout **out);

/* At least `bytes` of memory. Returning it, which may be NULL, keeps it for reuse. */
tdict_status tdi_borrow_buffer(tdict_mpi *mpi, int64_t bytes, tdi_storage **out);
void tdi_return_buffer(tdict_mpi *mpi, tdi_storage *buffer);

enum {
    TDI_SENDS = 1,
    TDI_RECEIVES = 2,
    TDI_REDUCES = 4, /* so it passes over non-tensor entries */
    TDI_WHOLE = 8    /* its dicts are the rows of one */
};

/* Where MPI reads or writes the images of some dicts, side by side: in the dicts, or a buffer. */
typedef struct tdi_endpoint {
    tdict_mpi *mpi;
    unsigned role;
    tdict *const *dicts; /* NULL if the caller deals with the images */
    size_t count;

    /* While it is open. */
    tdi_layout *layout;
    char *images;
    tdi_span span;
    tdi_storage *buffer;
} tdi_endpoint;

/* Check the dicts against a layout, which is rank `owner`'s, and pack them if they are to be sent.
 */
tdict_status tdi_endpoint_open(tdi_endpoint *endpoint, tdi_layout *layout, int owner);

/* The same, in the layout of the first dict. */
tdict_status tdi_endpoint_open_own(tdi_endpoint *endpoint);

/* Once the images have arrived. */
tdict_status tdi_endpoint_deliver(const tdi_endpoint *endpoint);
void tdi_endpoint_close(tdi_endpoint *endpoint);

static inline char *tdi_endpoint_image(const tdi_endpoint *endpoint, int position)
{
    return endpoint->images + position * endpoint->layout->bytes;
}

static inline int tdi_lines(int64_t bytes)
{
    return (int)(bytes / TDI_ALIGNMENT);
}

/* A dict of its own with the values of an image. */
tdict_status tdi_endpoint_clone(const tdi_endpoint *endpoint, const tdict_place *place,
                                tdict **out);

/* handshake.c */

typedef enum tdi_call {
    TDI_BROADCAST,
    TDI_SCATTER,
    TDI_GATHER,
    TDI_ALL_GATHER,
    TDI_ALL_REDUCE,
    TDI_PUBLISH,
    TDI_EXTEND,
    TDI_OPTIMIZER_STEP
} tdi_call;

/* Exchange headers. If any rank has failed, or is in another call, all give the same error. */
tdict_status tdi_handshake(tdict_mpi *mpi, tdi_mpi_header header, tdict_status status);

bool tdi_all_have_layout(const tdict_mpi *mpi, uint64_t fingerprint);

/* One rank's side of a collective call. An endpoint that it does not use has a `count` of 0. */
typedef struct tdi_collective {
    tdict_mpi *mpi;
    tdi_mpi_header header; /* the caller sets the call, root and reduction */
    bool root_leads;       /* its layout is used, and not that of the first rank to have one */
    tdi_endpoint part, whole;
    tdi_layout *layout; /* borrowed from an endpoint, once agreed */
    bool anyone_clones;
    /* Called with the endpoints open, for whatever else may fail; may be NULL. */
    tdict_status (*get_ready)(struct tdi_collective *self);
    void *context;
} tdi_collective;

/* Open every rank's endpoints in one layout, or fail on all. `status` is how this rank has fared.
 */
tdict_status tdi_collective_open(tdi_collective *self, tdict_status status);
void tdi_collective_close(tdi_collective *self);

#define TDI_COLLECTIVE(name, ...)                                                                  \
    TDI_CLEANUP(tdi_collective_close) tdi_collective name = {__VA_ARGS__}

/* reduce.c */

tdict_status tdi_all_reduce(tdict_mpi *mpi, char *values, int64_t count, tdict_dtype dtype,
                            tdict_reduction reduction);

/* request.c */

/* Take every request as far as it can go without waiting. */
void tdi_advance_requests(tdict_mpi *mpi);
void tdi_abandon_requests(tdict_mpi *mpi);

#endif
