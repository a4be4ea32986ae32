/* pytdict._core: libtdict's public API, call for call. Names and keywords are given in Python. */
#ifndef PYTDICT_CORE_H
#define PYTDICT_CORE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>
#include <tdict/tdict.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CLEANUP(function) __attribute__((cleanup(function)))

/* Marks a function that pytdict._mpi uses too. It is exported with a prefix, so that it cannot
 * clash with another library's symbol. */
#define SHARED(name) __asm__("pytdict_" #name) __attribute__((visibility("default")))

static inline void drop_at(PyObject **object)
{
    Py_XDECREF(*object);
}

/* A reference that is dropped when it leaves scope. */
#define OWNED CLEANUP(drop_at)

static inline void release_dict_at(tdict **td)
{
    tdict_release(*td);
}

#define OWNED_DICT CLEANUP(release_dict_at)

/* Initial-exec, because glibc allocates a loaded module's other thread-locals on first use, and
 * aborts if it cannot. */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

static inline int64_t numel_of(int rank, const int64_t *shape)
{
    int64_t count = 1;
    while (rank--)
        count *= shape[rank];
    return count;
}

/* module.c */

/* Raise for `status`, unless a callback has raised already. The second returns NULL. */
void set_error(tdict_status status, const char *message);
PyObject *raise_status(tdict_status status) SHARED(raise_status);

/* None for TDICT_OK. NULL, with an exception, for any other status or if a callback has raised. */
PyObject *none_unless(tdict_status status) SHARED(none_unless);

/* These give None for NULL; the second also frees its argument. */
PyObject *text_or_none(const char *text) SHARED(text_or_none);
PyObject *take_string(char *text);

PyObject *tuple_of(tdict_shape shape);
PyObject *name_of(tdict_device device);

/* Store `item` in a list that is being built. If `item` is NULL or that fails, release the list and
 * set it to NULL. */
bool put_item(PyObject **list, size_t position, PyObject *item);

int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **out) SHARED(add_type);
void free_object(PyObject *self) SHARED(free_object);

/* One for each file that has types or functions. */
int add_tensor(PyObject *module);
int add_dict(PyObject *module);
int add_files(PyObject *module);
int add_task(PyObject *module);
int add_pool(PyObject *module);
int add_env(PyObject *module);
int add_board(PyObject *module);
int add_queue(PyObject *module);
int add_plain(PyObject *module);
int add_replay(PyObject *module);
int add_loader(PyObject *module);
int add_feed(PyObject *module);
int add_memory(PyObject *module);
int add_transfer(PyObject *module);
int add_stateful(PyObject *module);
int add_optimizer(PyObject *module);
int add_cache(PyObject *module);
int add_bag(PyObject *module);
int add_torch(PyObject *module);
int add_extension_api(PyObject *module);

#endif
