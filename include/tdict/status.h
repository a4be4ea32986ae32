/** @file
 * Status codes and error messages.
 */
#ifndef TDICT_STATUS_H
#define TDICT_STATUS_H

#ifdef __cplusplus
#define TDICT_BEGIN_DECLS extern "C" {
#define TDICT_END_DECLS }
#else
#define TDICT_BEGIN_DECLS
#define TDICT_END_DECLS
#endif

#ifdef __GNUC__
#define TDICT_API __attribute__((visibility("default")))
#define TDICT_PRINTF_(at) __attribute__((format(printf, at, (at) + 1)))
#else
#define TDICT_API
#define TDICT_PRINTF_(at)
#endif

/* GCC's own warn_unused_result does not go on a type, and a cast to void does not silence it. So
 * GCC gets C23's attribute, which -pedantic accepts in earlier standards as an extension. */
#if defined __clang__
#define TDICT_EXTENSION_
#define TDICT_NODISCARD_ __attribute__((warn_unused_result))
#elif defined __GNUC__ && (__GNUC__ >= 11 || defined __cplusplus)
#define TDICT_EXTENSION_ __extension__
#define TDICT_NODISCARD_ [[__nodiscard__]]
#else
#define TDICT_EXTENSION_
#define TDICT_NODISCARD_
#endif

TDICT_BEGIN_DECLS

/** Zero is success. Later releases may add codes. Clang, and GCC from version 11, warn about a call
 *  whose status is ignored, unless it is cast to `void`. */
TDICT_EXTENSION_ typedef enum TDICT_NODISCARD_ tdict_status {
    TDICT_OK = 0,
    TDICT_E_ARG = 1,          /**< An argument is NULL or malformed. */
    TDICT_E_KEY = 2,          /**< A key is missing, or holds another kind of entry. */
    TDICT_E_INDEX = 3,        /**< An index or dim is out of range. */
    TDICT_E_SHAPE = 4,        /**< Shapes or batch sizes do not fit together. */
    TDICT_E_DTYPE = 5,        /**< A dtype cannot be converted, or cannot hold the value. */
    TDICT_E_LOCKED = 6,       /**< The structure is locked. */
    TDICT_E_READ_ONLY = 7,    /**< The storage is read-only. */
    TDICT_E_NO_VIEW = 8,      /**< The result would have to be a copy. */
    TDICT_E_EXISTS = 9,       /**< The key, name or path is taken. */
    TDICT_E_NOT_FOUND = 10,   /**< No such file or segment. */
    TDICT_E_STATE = 11,       /**< The dict's backing or use forbids this. */
    TDICT_E_LIMIT = 12,       /**< A limit of the library or of the system was reached. */
    TDICT_E_NO_MEMORY = 13,   /**< Out of memory. */
    TDICT_E_NO_SPACE = 14,    /**< /dev/shm, the disk or a non-tensor entry is full. */
    TDICT_E_FORMAT = 15,      /**< A file or JSON text is damaged or of an unknown kind. */
    TDICT_E_UNSUPPORTED = 16, /**< Valid, but beyond this build or this machine. */
    TDICT_E_OS = 17,          /**< Any other system error; errno holds it. */
    TDICT_E_TIMEOUT = 18,     /**< A wait ran out of time. */
    TDICT_E_INTERRUPTED = 19, /**< The thread's interrupt check ended a wait. */
    TDICT_E_WORKER = 20,      /**< A worker's callback failed, or the worker died. */
    TDICT_E_DEVICE = 21,      /**< The GPU's driver failed; a write may be partly done. */
    TDICT_E_MPI = 22,         /**< MPI failed; a write may be partly done. */
    TDICT_E_CLOSED = 23       /**< The queue has been closed. */
} tdict_status;

/** The message of this thread's latest failure, with the key, shapes or path involved. Never NULL.
 *  The thread's next call into the library may change it, except for calls such as
 *  tdict_status_name() that end in `_name` and only return a string. */
TDICT_API const char *tdict_last_error(void);

/** The name of a code, such as "TDICT_E_KEY". */
TDICT_API const char *tdict_status_name(tdict_status status);

TDICT_END_DECLS

#endif
