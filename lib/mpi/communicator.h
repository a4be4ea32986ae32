/* The handle, and what libtdict-mpi's files share. */
#ifndef TDI_MPI_LINK_H
#define TDI_MPI_LINK_H

#include "ipc/layout.h"

#include <tdict/mpi.h>

enum { TDI_KEPT_LAYOUTS = 32, TDI_KEPT_BUFFERS = 4, TDI_REASON_BYTES = 2600 };

/* What a rank tells the others before any values move. */
typedef struct tdi_offer {
    int32_t status;
    int32_t root;
    int16_t call, reduction;
    int32_t clones; /* it is to make a new dict */
    /* Its layout; a fingerprint of 0 if it has none. */
    uint64_t fingerprint;
    int64_t structure_bytes;
    tdi_text_room room;
} tdi_offer;

struct tdict_mpi {
    size_t refs;
    int rank, size, largest_tag;
    MPI_Comm front; /* collectives, and the first message of a transfer, under the caller's tag */
    MPI_Comm back;  /* the rest of a transfer, under tags of our own */
    MPI_Datatype line; /* images are counted in these, as MPI's counts are ints */
    tdi_offer *offers; /* everyone's, from the last meeting */
    /* For each rank, a number that is the same in every handle: its rank in our world, if any. */
    int64_t *processes;

    tdi_layout *layouts[TDI_KEPT_LAYOUTS]; /* the last used comes first */
    tdi_storage *buffers[TDI_KEPT_BUFFERS];
    tdict_mpi_request *requests; /* those under way */
    int next_ticket;
};

/* link.c */

void tdi_mpi_failed(int code, const char *call);
#define TDI_MPI(function, ...)                                                                     \
    __extension__({                                                                                \
        int code_ = function(__VA_ARGS__);                                                         \
        code_ == MPI_SUCCESS ? TDICT_OK : (tdi_mpi_failed(code_, #function), TDICT_E_MPI);         \
    })

/* Whether this process can use MPI through the handle, which may be NULL. */
bool tdi_link_is_live(const tdict_mpi *mpi);
tdict_status tdi_link_check(const tdict_mpi *mpi);
tdict_status tdi_check_rank(const tdict_mpi *mpi, int rank);

#define tdi_missing(name) tdi_fail(TDICT_E_ARG, "'%s' is NULL", name)

/* port.c */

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
typedef struct tdi_port {
    tdict_mpi *mpi;
    unsigned role;
    tdict *const *dicts; /* NULL if the caller deals with the images */
    size_t count;

    /* While it is open. */
    tdi_layout *layout;
    char *images;
    tdi_span span;
    tdi_storage *buffer;
} tdi_port;

/* Check the dicts against a layout, which is rank `owner`'s, and pack them if they are to be sent.
 */
tdict_status tdi_port_open(tdi_port *port, tdi_layout *layout, int owner);

/* The same, in the layout of the first dict. */
tdict_status tdi_port_open_own(tdi_port *port);

/* Once the images have arrived. */
tdict_status tdi_port_deliver(const tdi_port *port);
void tdi_port_close(tdi_port *port);

static inline char *tdi_port_image(const tdi_port *port, int position)
{
    return port->images + position * port->layout->bytes;
}

static inline int tdi_lines(int64_t bytes)
{
    return (int)(bytes / TDI_ALIGNMENT);
}

/* A dict of its own with the values of an image. */
tdict_status tdi_port_clone(const tdi_port *port, const tdict_place *place, tdict **out);

/* meeting.c */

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

/* Exchange offers. If any rank has failed, or is in another call, all give the same error. */
tdict_status tdi_meet(tdict_mpi *mpi, tdi_offer offer, tdict_status status);

bool tdi_all_offer(const tdict_mpi *mpi, uint64_t fingerprint);

/* One rank's side of a collective call. A port that it does not use has a `count` of 0. */
typedef struct tdi_collective {
    tdict_mpi *mpi;
    tdi_offer offer; /* the caller sets the call, root and reduction */
    bool root_leads; /* its layout is used, and not that of the first rank to have one */
    tdi_port part, whole;
    tdi_layout *layout; /* borrowed from a port, once agreed */
    bool anyone_clones;
    /* Called with the ports open, for whatever else may fail; may be NULL. */
    tdict_status (*get_ready)(struct tdi_collective *self);
    void *context;
} tdi_collective;

/* Open every rank's ports in one layout, or fail on all. `status` is how this rank has fared. */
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
