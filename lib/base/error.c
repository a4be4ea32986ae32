#include "base/error.h"

#include "base/utf8.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { DETAIL_BYTES = TDI_MESSAGE_BYTES, PATH_BYTES = 512 };

typedef struct record {
    char detail[DETAIL_BYTES];
    char path[PATH_BYTES];
    char message[DETAIL_BYTES + PATH_BYTES + 8];
} record;

/* A record is too large for a thread-local, so a thread gets one at its first failure. */
static pthread_key_t key;
static atomic_bool has_key;
static TDI_THREAD_LOCAL bool went_unrecorded;

static void make_key(void)
{
    has_key = !pthread_key_create(&key, free);
}

static record *own_record(void)
{
    return has_key ? pthread_getspecific(key) : NULL;
}

static record *new_record(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int error = errno;
    pthread_once(&once, make_key);
    record *last = has_key ? calloc(1, sizeof *last) : NULL;
    if (last && pthread_setspecific(key, last))
        free(TDI_TAKE(last));
    errno = error;
    return last;
}

const char *tdict_last_error(void)
{
    record *last = own_record();
    if (!last)
        return went_unrecorded ? "out of memory" : "";
    if (!last->path[0])
        return last->detail;
    snprintf(last->message, sizeof last->message, "key %s: %s", last->path, last->detail);
    return last->message;
}

void tdi_error_set(const char *format, ...)
{
    record *last = own_record();
    went_unrecorded = !last && !(last = new_record());
    if (!last)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(last->detail, sizeof last->detail, format, args);
    va_end(args);
    last->path[0] = '\0';
}

void tdi_error_clear(void)
{
    record *last = own_record();
    went_unrecorded = false;
    if (last)
        last->detail[0] = last->path[0] = '\0';
}

void tdi_error_copy(char message[TDI_MESSAGE_BYTES])
{
    snprintf(message, TDI_MESSAGE_BYTES, "%.*s", TDI_MESSAGE_BYTES - 1, tdict_last_error());
}

void tdi_error_restore(const char *message)
{
    if (strcmp(message, tdict_last_error()) != 0)
        tdi_error_set("%s", message);
}

void tdi_error_set_os(int error, const char *format, ...)
{
    char what[DETAIL_BYTES - 256];
    va_list args;
    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    errno = error;
    tdi_error_set("%s: %m", what);
    errno = error;
}

void tdi_error_prefix(const char *format, ...)
{
    char prefix[DETAIL_BYTES / 2], cause[sizeof own_record()->message];
    va_list args;
    va_start(args, format);
    vsnprintf(prefix, sizeof prefix, format, args);
    va_end(args);
    snprintf(cause, sizeof cause, "%s", tdict_last_error());
    tdi_error_set("%s: %s", prefix, cause);
}

/* A path too long for the buffer keeps its inner end, which is nearer the fault. */
static void prepend_step(const char *step)
{
    record *last = own_record();
    if (!last || last->path[0] == '.')
        return;
    size_t have = strlen(last->path);
    if (have + strlen(step) + sizeof "..." > sizeof last->path)
        step = "...";
    size_t length = strlen(step);
    memmove(last->path + length, last->path, have + 1);
    memmove(last->path, step, length);
}

void tdi_error_add_key(const char *name, size_t length)
{
    char step[sizeof(tdi_quoted) + 2];
    snprintf(step, sizeof step, "[%s]", TDI_QUOTE(name, length));
    prepend_step(step);
}

void tdi_error_add_member(int64_t position)
{
    char step[24];
    snprintf(step, sizeof step, "[%" PRId64 "]", position);
    prepend_step(step);
}

tdict_status tdi_error_drop_key(tdict_status status)
{
    record *last = status ? own_record() : NULL;
    if (last)
        last->path[0] = '\0';
    return status;
}

tdict_status tdi_errno_status(int error)
{
    switch (error) {
    case ENOENT:
        return TDICT_E_NOT_FOUND;
    case EEXIST:
        return TDICT_E_EXISTS;
    case ENOMEM:
        return TDICT_E_NO_MEMORY;
    case ENOSPC:
    case EDQUOT:
        return TDICT_E_NO_SPACE;
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENAMETOOLONG:
        return TDICT_E_LIMIT;
    default:
        return TDICT_E_OS;
    }
}

const char *tdict_status_name(tdict_status status)
{
#define NAME(code) [code] = #code
    static const char *const names[] = {
        NAME(TDICT_OK),        NAME(TDICT_E_ARG),         NAME(TDICT_E_KEY),
        NAME(TDICT_E_INDEX),   NAME(TDICT_E_SHAPE),       NAME(TDICT_E_DTYPE),
        NAME(TDICT_E_LOCKED),  NAME(TDICT_E_READ_ONLY),   NAME(TDICT_E_NO_VIEW),
        NAME(TDICT_E_EXISTS),  NAME(TDICT_E_NOT_FOUND),   NAME(TDICT_E_STATE),
        NAME(TDICT_E_LIMIT),   NAME(TDICT_E_NO_MEMORY),   NAME(TDICT_E_NO_SPACE),
        NAME(TDICT_E_FORMAT),  NAME(TDICT_E_UNSUPPORTED), NAME(TDICT_E_OS),
        NAME(TDICT_E_TIMEOUT), NAME(TDICT_E_INTERRUPTED), NAME(TDICT_E_WORKER),
        NAME(TDICT_E_DEVICE),  NAME(TDICT_E_MPI),         NAME(TDICT_E_CLOSED),
    };
#undef NAME
    return (size_t)status < TDI_COUNT(names) ? names[status] : "unknown status";
}
