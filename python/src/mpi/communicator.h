/* pytdict._mpi: mpi.h, call for call, on the libtdict and the helpers in pytdict._core. */
#ifndef PYTDICT_MPI_COMMUNICATOR_H
#define PYTDICT_MPI_COMMUNICATOR_H

#include "dict/dict.h"

#include <tdict/mpi.h>

/* A request. If its Python object is collected while a call is using the communicator, it waits in
 * `dropped` until that call ends. */
typedef struct request_node {
    struct request_node *next;
    tdict_mpi_request *request;
} request_node;

typedef struct py_communicator {
    PyObject_HEAD
    tdict_mpi *mpi; /* NULL once closed */
    guard guard;
    _Atomic unsigned long calls; /* that reached the library, or could not get the guard */
    request_node *dropped;
} py_communicator;

/* The dicts of one call, which has at most two. */
typedef tdict *call_dicts[2];

bool enter(py_communicator *self);
tdict_status leave(py_communicator *self, tdict_status status);

/* WAIT() for a call that uses the handle. */
#define EXCHANGE(self, dicts, call)                                                                \
    (enter(self)                                                                                   \
         ? leave(self, WAIT(&(self)->guard, dicts, COUNT(dicts), ((void)(self)->calls++, call)))   \
         : TDICT_E_STATE)

/* Release it as soon as no call has the handle. */
void drop_request(py_communicator *self, request_node *dropped);

/* request.c */
PyObject *start_send(PyObject *self, PyObject *args);
PyObject *start_receive(PyObject *self, PyObject *args);
int add_request(PyObject *module);

#endif
