/* What this rank hands to MPI, as seen through its profiling interface. */
#ifndef TESTS_MPI_WIRETAP_H
#define TESTS_MPI_WIRETAP_H

#include "ranks.h"

/* A key by which a structure is recognised. */
#define TELLTALE "a key that only a structure holds"

/* Longer than any message by which ranks agree. */
enum { PAYLOAD_BYTES = 4096 };

typedef struct message {
    const void *buffer;
    int64_t bytes; /* for each rank, in a gather or scatter */
} message;

typedef struct traffic {
    int calls;
    int structures; /* sent, or broadcast in either direction */
    int payload_count;
    message payloads[4]; /* the first ones */
} traffic;

void start_listening(void);
traffic stop_listening(void);

/* Communicators and datatypes that have been made and not freed. */
extern int mpi_objects;

#endif
