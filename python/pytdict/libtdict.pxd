# For Cython: pytdict.h, and the calls that make a dict and reach its values. The headers document
# them. Declare any others in a `cdef extern from "tdict/tdict.h"` block of your own.

from libc.stdint cimport int64_t, uint32_t

cdef extern from "tdict/tdict.h" nogil:
    ctypedef struct tdict

    ctypedef enum tdict_status:
        TDICT_OK, TDICT_E_ARG, TDICT_E_KEY, TDICT_E_INDEX, TDICT_E_SHAPE, TDICT_E_DTYPE

    ctypedef enum tdict_dtype:
        TDICT_BOOL
        TDICT_UINT8, TDICT_UINT16, TDICT_UINT32, TDICT_UINT64
        TDICT_INT8, TDICT_INT16, TDICT_INT32, TDICT_INT64
        TDICT_FLOAT16, TDICT_BFLOAT16, TDICT_FLOAT32, TDICT_FLOAT64
        TDICT_COMPLEX64, TDICT_COMPLEX128

    enum:
        TDICT_NO_WRITE

    ctypedef struct tdict_shape:
        int rank
        const int64_t *dims

    ctypedef struct tdict_key:
        size_t count
        const char **parts
        const size_t *lengths

    tdict_shape TDICT_SHAPE(int64_t length, ...)
    const tdict_shape TDICT_NO_DIMS
    tdict_key TDICT_KEY(const char *part, ...)

    const char *tdict_last_error()
    tdict_status tdict_new(tdict_shape batch_size, tdict **out)
    tdict *tdict_retain(tdict *td)
    void tdict_release(tdict *td)
    tdict_shape tdict_batch_size(const tdict *td)
    tdict_status tdict_add(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features)
    void *tdict_data(const tdict *td, tdict_key key, tdict_dtype dtype)
    const void *tdict_const_data(const tdict *td, tdict_key key, tdict_dtype dtype)

cdef extern from "pytdict.h":
    ctypedef struct pytdict_loan:
        tdict *td
        uint32_t flags

    int pytdict_import() except -1
    bint pytdict_is_dict(object value) except -1
    int pytdict_borrow(object value, uint32_t flags, pytdict_loan *loan) except -1
    void pytdict_end_loan(pytdict_loan *loan)
    object pytdict_adopt(tdict *td)
    object pytdict_raise(tdict_status status, const char *message)
    int pytdict_check(tdict_status status) except -1
