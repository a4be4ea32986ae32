/* What the machine and this process's cgroup allow. */
#ifndef TDI_BASE_QUOTA_H
#define TDI_BASE_QUOTA_H

#include <stdint.h>

/* `root` is "" for the running system; tests pass a directory with their own proc/ and sys/. */

/* The CPU quota in whole CPUs, at least 1; INT32_MAX if there is none. */
int tdi_cgroup_cpus(const char *root);

/* How many threads of the whole machine are running or waiting for a CPU; 0 if unknown. */
int64_t tdi_runnable_threads(const char *root);

/* Bytes of shared memory that could be had before the OOM killer runs; INT64_MAX if unknown. */
int64_t tdi_memory_room(const char *root);

/* The physical memory, or the cgroup's limit if that is lower. */
int64_t tdi_memory_total(const char *root);

/* How many memory mappings a process may have; 0 if unknown. */
int64_t tdi_max_mappings(void);

/* An allocation up to this size is not worth a call of tdi_memory_room(). */
enum { TDI_SURELY_FITS = 64 << 20 };

#endif
