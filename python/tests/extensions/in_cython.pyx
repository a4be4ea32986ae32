"""An extension module in Cython."""

from pytdict.libtdict cimport *

pytdict_import()


def scale(td, float factor):
    cdef pytdict_loan loan
    cdef float *x
    cdef Py_ssize_t row
    pytdict_borrow(td, 0, &loan)
    try:
        x = <float *>tdict_data(loan.td, TDICT_KEY("x"), TDICT_FLOAT32)
        if not x:
            pytdict_raise(TDICT_E_ARG, NULL)
        with nogil:
            for row in range(tdict_batch_size(loan.td).dims[0]):
                x[row] *= factor
    finally:
        pytdict_end_loan(&loan)


def last(td):
    cdef pytdict_loan loan
    cdef const float *x
    pytdict_borrow(td, TDICT_NO_WRITE, &loan)
    try:
        x = <const float *>tdict_const_data(loan.td, TDICT_KEY("x"), TDICT_FLOAT32)
        if not x:
            pytdict_raise(TDICT_E_ARG, NULL)
        return x[tdict_batch_size(loan.td).dims[0] - 1]
    finally:
        pytdict_end_loan(&loan)


def add_key(td):
    cdef pytdict_loan loan
    pytdict_borrow(td, 0, &loan)
    try:
        pytdict_check(tdict_add(loan.td, TDICT_KEY("new", "key"), TDICT_BOOL, TDICT_SHAPE(2, 3)))
    finally:
        pytdict_end_loan(&loan)


def zeros(int64_t rows):
    cdef tdict *made
    pytdict_check(tdict_new(TDICT_SHAPE(rows), &made))
    td = pytdict_adopt(made)
    pytdict_check(tdict_add(made, TDICT_KEY("x"), TDICT_FLOAT32, TDICT_NO_DIMS))
    return td


def keep(td):
    cdef pytdict_loan loan
    pytdict_borrow(td, TDICT_NO_WRITE, &loan)
    try:
        return pytdict_adopt(tdict_retain(loan.td))
    finally:
        pytdict_end_loan(&loan)
