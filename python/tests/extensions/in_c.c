/* An extension module in C, on the stable ABI. */
#define Py_LIMITED_API 0x030B0000
#include <pytdict.h>

#define X TDICT_KEY("x")

static PyObject *scale(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object;
    float factor;
    pytdict_loan loan;
    if (!PyArg_ParseTuple(args, "Of", &object, &factor) || pytdict_borrow(object, 0, &loan))
        return NULL;
    float *x = tdict_data(loan.td, X, TDICT_FLOAT32);
    for (int64_t row = 0; x && row < tdict_batch_size(loan.td).dims[0]; row++)
        x[row] *= factor;
    PyObject *result = x ? Py_NewRef(Py_None) : pytdict_raise(TDICT_E_ARG, NULL);
    pytdict_end_loan(&loan);
    pytdict_end_loan(&loan); /* which does nothing */
    return result;
}

static PyObject *last(PyObject *Py_UNUSED(module), PyObject *object)
{
    pytdict_loan loan;
    if (pytdict_borrow(object, TDICT_NO_WRITE, &loan))
        return NULL;
    const float *x = tdict_const_data(loan.td, X, TDICT_FLOAT32);
    PyObject *result = x ? PyFloat_FromDouble(x[tdict_batch_size(loan.td).dims[0] - 1])
                         : pytdict_raise(TDICT_E_ARG, NULL);
    pytdict_end_loan(&loan);
    return result;
}

static PyObject *add_key(PyObject *Py_UNUSED(module), PyObject *object)
{
    pytdict_loan loan;
    if (pytdict_borrow(object, 0, &loan))
        return NULL;
    int failed = pytdict_check(tdict_add(loan.td, TDICT_KEY("new"), TDICT_BOOL, TDICT_NO_DIMS));
    pytdict_end_loan(&loan);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *zeros(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long rows;
    tdict *td;
    if (!PyArg_ParseTuple(args, "L", &rows) || pytdict_check(tdict_new(TDICT_SHAPE(rows), &td)))
        return NULL;
    if (pytdict_check(tdict_add(td, X, TDICT_FLOAT32, TDICT_NO_DIMS)))
        return tdict_release(td), NULL;
    return pytdict_adopt(td);
}

static PyObject *keep(PyObject *Py_UNUSED(module), PyObject *object)
{
    pytdict_loan loan;
    if (pytdict_borrow(object, TDICT_NO_WRITE, &loan))
        return NULL;
    tdict *kept = tdict_retain(loan.td);
    pytdict_end_loan(&loan);
    return pytdict_adopt(kept);
}

PyMODINIT_FUNC PyInit_in_c(void)
{
    static PyMethodDef functions[] = {
        {"scale", scale, METH_VARARGS, NULL}, {"last", last, METH_O, NULL},
        {"add_key", add_key, METH_O, NULL},   {"zeros", zeros, METH_VARARGS, NULL},
        {"keep", keep, METH_O, NULL},         {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "in_c", .m_methods = functions};
#ifndef WITHOUT_IMPORT
    if (pytdict_import())
        return NULL;
#endif
    return PyModule_Create(&module);
}
