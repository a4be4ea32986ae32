/* pytdict._mpi: mpi.h, call for call, on the libtdict and the helpers in pytdict._core. */
#ifndef PYTDICT_MPI_COMMUNICATOR_H
#define PYTDICT_MPI_COMMUNICATOR_H

#include "dict/dict.h"

#include <tdict/mpi.h>

/* It outlives its object if that is collected while some call has the handle. */
typedef struct pending {
    struct pending *next;
    tdict_mpi_request *request;
} pending;

typedef struct py_communicator {
    PyObject_HEAD
    tdict_mpi *mpi; /* NULL once closed */
    turn turn;
    _Atomic unsigned long calls; /* that reached the library, or could not have the turn */
    pending *dropped;
} py_communicator;

/* The most that a call has. */
typedef tdict *call_dicts[2];

bool enter(py_communicator *self);
tdict_status leave(py_communicator *self, tdict_status status);

/* WAIT() for a call that uses the handle. */
#define EXCHANGE(self, dicts, call)                                                                \
    (enter(self)                                                                                   \
         ? leave(self, WAIT(&(self)->turn, dicts, COUNT(dicts), ((void)(self)->calls++, call)))    \
         : TDICT_E_STATE)

/* Release it as soon as no call has the handle. */
void drop_pending(py_communicator *self, pending *dropped);

/* request.c */
PyObject *start_send(PyObject *self, PyObject *args);
PyObject *start_receive(PyObject *self, PyObject *args);
int add_request(PyObject *module);

#endif
