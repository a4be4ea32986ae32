/* Recording failures. The key path is added as the failure unwinds, so success pays nothing. */
#ifndef TDI_BASE_ERROR_H
#define TDI_BASE_ERROR_H

#include "base/compiler.h"

#include <tdict/types.h>

/* Only for scopes whose resources are all TDI_CLEANUP variables. */
#define TDI_TRY(call)                                                                              \
    do {                                                                                           \
        tdict_status tried_ = (call);                                                              \
        if (TDI_UNLIKELY(tried_))                                                                  \
            return tried_;                                                                         \
    } while (0)

#define TDI_REQUIRE(argument)                                                                      \
    do {                                                                                           \
        if (TDI_UNLIKELY(!(argument)))                                                             \
            return tdi_fail(TDICT_E_ARG, "%s: '%s' is NULL", __func__, #argument);                 \
    } while (0)

/* Check a pointer result and clear it, so that every failure leaves it NULL. */
#define TDI_RESULT(out)                                                                            \
    do {                                                                                           \
        TDI_REQUIRE(out);                                                                          \
        *(out) = NULL;                                                                             \
    } while (0)

#define TDI_COLD __attribute__((cold))

TDI_SHARED TDI_COLD TDI_PRINTF(1) void tdi_error_set(const char *format, ...);
TDI_COLD TDI_PRINTF(2) void tdi_error_set_os(int error, const char *format, ...);
TDI_SHARED TDI_COLD TDI_PRINTF(1) void tdi_error_prefix(const char *format, ...);
TDI_COLD void tdi_error_add_key(const char *name, size_t length);
TDI_COLD void tdi_error_add_member(int64_t position);
TDI_COLD tdict_status tdi_errno_status(int error);
void tdi_error_clear(void);

/* These are macros so that the compiler and the analyser see the status. */
#define tdi_fail(status, ...) (tdi_error_set(__VA_ARGS__), (status))
#define tdi_no_memory() tdi_fail(TDICT_E_NO_MEMORY, "out of memory")
#define tdi_fail_os(error, ...)                                                                    \
    __extension__({                                                                                \
        int error_ = (error);                                                                      \
        tdi_error_set_os(error_, __VA_ARGS__);                                                     \
        tdict_status status_ = tdi_errno_status(error_);                                           \
        status_ ? status_ : TDICT_E_OS;                                                            \
    })

/* TDI_KEEP_ERROR runs clean-up code after a failure, and preserves the message and errno. */
enum { TDI_MESSAGE_BYTES = 2048 };
void tdi_error_copy(char message[TDI_MESSAGE_BYTES]);
void tdi_error_restore(const char *message);
#define TDI_KEEP_ERROR(call)                                                                       \
    do {                                                                                           \
        char message_[TDI_MESSAGE_BYTES];                                                          \
        int errno_ = errno;                                                                        \
        tdi_error_copy(message_);                                                                  \
        call;                                                                                      \
        tdi_error_restore(message_);                                                               \
        errno = errno_;                                                                            \
    } while (0)

static inline tdict_status tdi_in_key(tdict_status status, const char *name, size_t length)
{
    if (TDI_UNLIKELY(status))
        tdi_error_add_key(name, length);
    return status;
}

/* Forget the key path so far, for a caller that will add the same again. */
tdict_status tdi_error_drop_key(tdict_status status);

static inline tdict_status tdi_in_member(tdict_status status, int64_t position)
{
    if (TDI_UNLIKELY(status))
        tdi_error_add_member(position);
    return status;
}

static inline tdict_status tdi_in_file(tdict_status status, const char *path)
{
    if (TDI_UNLIKELY(status))
        tdi_error_prefix("%s", path);
    return status;
}

#endif
