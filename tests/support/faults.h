/* Making the library's allocations and system calls fail. The program is linked to the static
 * library with -Wl,--wrap for each function that faults.c defines as __wrap_NAME. */
#ifndef TESTS_SUPPORT_FAULTS_H
#define TESTS_SUPPORT_FAULTS_H

#include <stdbool.h>

/* In place of an errno: the process gets SIGKILL, or a pwrite() writes a single byte. */
enum { FAULT_KILL = -1, FAULT_SHORT_WRITE = -2 };

#define ANY_SYSTEM_CALL "*"

typedef struct fault {
    const char *function; /* a system call, ANY_SYSTEM_CALL, or NULL for all that allocate memory */
    int error;
    int position;      /* calls that succeed first */
    bool persistent;   /* all later calls fail too */
    void (*act)(void); /* if not NULL, this runs before the call, which then does not fail */
} fault;

void fault_arm(fault planned);

/* Returns whether the fault occurred. */
bool fault_disarm(void);

/* From now on be a file system that can do little, as mounts of object stores are: no O_TMPFILE,
 * flags for renames, links, reserving or truncating, and writes only at the end of a file. */
void fault_limit_file_system(bool is_limited);

/* The system calls made while last armed, each followed by a space. */
const char *fault_trace(void);

/* Blocks that were allocated while armed and have not been freed. */
int fault_live_blocks(void);

#endif
