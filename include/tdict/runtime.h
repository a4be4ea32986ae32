/** @file
 * The version, and the process-wide settings of the copy engine.
 */
#ifndef TDICT_RUNTIME_H
#define TDICT_RUNTIME_H

#include <tdict/status.h>

#define TDICT_VERSION "0.2.0"
#define TDICT_VERSION_NUMBER 200 /**< major * 10000 + minor * 100 + patch */

TDICT_BEGIN_DECLS

/** The TDICT_VERSION of the library that is running. */
TDICT_API const char *tdict_version(void);

/** The most threads, the caller's included, that one large copy may use. 0 restores the default:
 *  $TDICT_THREADS, or else 16. The calling thread's CPU affinity and the cgroup's CPU quota lower
 *  it further. Threads start when first needed, and again in a forked child. */
TDICT_API tdict_status tdict_set_threads(int count);

/** How many threads a large copy from this thread would use now. */
TDICT_API int tdict_threads(void);

/** The CPU quota of this process's cgroup, in whole CPUs and at least 1; INT32_MAX for none. */
TDICT_API int tdict_cpu_quota(void);

/** Choose the kernels: "portable", "avx2", "avx512" or "neon". NULL restores the default:
 *  $TDICT_ISA, or else the best that the CPU has. All give the same bits. */
TDICT_API tdict_status tdict_set_isa(const char *name);

/** The name of the kernels in use. */
TDICT_API const char *tdict_isa(void);

TDICT_END_DECLS

#endif
