/* The few GNU C extensions that the library leans on, and reference counts. */
#ifndef TDI_BASE_COMPILER_H
#define TDI_BASE_COMPILER_H

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define TDI_LIKELY(x) __builtin_expect(!!(x), 1)
#define TDI_UNLIKELY(x) __builtin_expect(!!(x), 0)
#define TDI_INLINE static inline __attribute__((always_inline))
#define TDI_NOINLINE __attribute__((noinline))
#define TDI_PRINTF(format_arg) __attribute__((format(printf, format_arg, (format_arg) + 1)))

/* In a library loaded by dlopen(), glibc allocates ordinary thread-locals on first use, and aborts
 * if it cannot. These go in static TLS instead, of which all such libraries together get some 1,600
 * bytes: keep them small. */
#define TDI_THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

/* Exported for libtdict-mpi alone, under a version that only its own release has. */
#define TDI_SHARED __attribute__((visibility("default")))

/* Retry a system call that returns an int for as long as a signal interrupts it. */
#define TDI_RETRY(call)                                                                            \
    __extension__({                                                                                \
        int result_;                                                                               \
        while ((result_ = (int)(call)) == -1 && errno == EINTR)                                    \
            continue;                                                                              \
        result_;                                                                                   \
    })

#define TDI_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TDI_MAX(a, b) ((a) > (b) ? (a) : (b))
#define TDI_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define TDI_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define TDI_ROUND_UP(n, unit) (((n) + (unit)-1) / (unit) * (unit))
#define TDI_SWAP(a, b)                                                                             \
    do {                                                                                           \
        __typeof__(a) swapped_ = (a);                                                              \
        (a) = (b);                                                                                 \
        (b) = swapped_;                                                                            \
    } while (0)

/* Variables that release what they hold when they leave scope, which makes early returns safe.
 * TDI_TAKE hands a pointer on instead. */
#define TDI_CLEANUP(function) __attribute__((cleanup(function)))
#define TDI_AUTO_FREE TDI_CLEANUP(tdi_free_at)
#define TDI_AUTO_CLOSE TDI_CLEANUP(tdi_close_at)
#define TDI_TAKE(pointer)                                                                          \
    __extension__({                                                                                \
        __typeof__(pointer) taken_ = (pointer);                                                    \
        (pointer) = NULL;                                                                          \
        taken_;                                                                                    \
    })

static inline void tdi_free_at(void *pointer)
{
    free(*(void **)pointer);
}

static inline void tdi_close_at(const int *fd)
{
    if (*fd >= 0)
        close(*fd);
}

static inline int tdi_take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

typedef atomic_size_t tdi_refs;

static inline void tdi_ref_add(tdi_refs *refs, size_t count)
{
    atomic_fetch_add_explicit(refs, count, memory_order_relaxed);
}

/* True if these were the last references. A sole owner skips the locked instruction. */
static inline bool tdi_ref_drop(tdi_refs *refs, size_t count)
{
    return atomic_load_explicit(refs, memory_order_acquire) == count ||
           atomic_fetch_sub_explicit(refs, count, memory_order_acq_rel) == count;
}

static inline bool tdi_ref_is_sole(tdi_refs *refs)
{
    return atomic_load_explicit(refs, memory_order_acquire) == 1;
}

#endif
