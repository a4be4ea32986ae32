/** @file
 * Where a dict's leaves live, and how other processes reach them.
 *
 * Space is reserved when a segment or file is made, so a full /dev/shm or disk gives
 * TDICT_E_NO_SPACE at that point instead of SIGBUS later. A segment or file without a name is freed
 * when the last process that uses it releases it, exits or is killed.
 */
#ifndef TDICT_BACKING_H
#define TDICT_BACKING_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

typedef enum tdict_backing {
    TDICT_HEAP = 0,   /**< Private memory, the caller's included. */
    TDICT_SHM = 1,    /**< A shared-memory segment. */
    TDICT_FILE = 2,   /**< A mapped file. */
    TDICT_PINNED = 3, /**< Private memory that is page-locked; see memory.h. */
    TDICT_DEVICE = 4, /**< A GPU, or TDICT_RAM_DEVICE. */
    TDICT_MIXED = -1  /**< From tdict_backing_of(): the leaves differ. */
} tdict_backing;

typedef enum tdict_access {
    TDICT_READ_ONLY = 0,     /**< Writes are TDICT_E_READ_ONLY. Others' writes are seen. */
    TDICT_COPY_ON_WRITE = 1, /**< Writes stay in this process. */
    TDICT_READ_WRITE = 2     /**< Writes reach the segment or file. Equal to O_RDWR. */
} tdict_access;

/** Where to put a new arena. */
typedef struct tdict_place {
    uint32_t struct_size;
    tdict_backing backing;
    /** The segment's shm_open() name, with or without the slash, or the file's path; NULL for none.
     *  A segment's name is removed when the process that made it drops its last view. A name that
     *  is in use is TDICT_E_EXISTS, but one whose users have all died is reused. A path that exists
     *  is TDICT_E_EXISTS too, unless the flags have TDICT_REPLACE. A file without a path is made in
     *  $TMPDIR, or else /var/tmp. */
    const char *name;
    uint32_t mode;  /**< Permissions, before the umask. 0 is 0600 for shm and 0666 for a file. */
    uint32_t flags; /**< TDICT_SPARSE; and for files, TDICT_REPLACE. */
    /** If not 0, every non-tensor entry gets room for a value per element, of at least this many
     *  bytes of JSON. See non_tensor.h. */
    uint64_t non_tensor_bytes;
    tdict_device device; /**< For TDICT_DEVICE. The CPU here means the heap. */
} tdict_place;

#define TDICT_PLACE_(backing, name, device)                                                        \
    TDICT_LIST_(tdict_place, {sizeof(tdict_place), backing, name, 0, 0, 0, device})
#define TDICT_IN_HEAP TDICT_PLACE_(TDICT_HEAP, NULL, TDICT_CPU_DEVICE)
#define TDICT_IN_SHM(name) TDICT_PLACE_(TDICT_SHM, name, TDICT_CPU_DEVICE)
#define TDICT_IN_FILE(path) TDICT_PLACE_(TDICT_FILE, path, TDICT_CPU_DEVICE)
#define TDICT_IN_PINNED TDICT_PLACE_(TDICT_PINNED, NULL, TDICT_CPU_DEVICE)
#define TDICT_ON(device) TDICT_PLACE_(TDICT_DEVICE, NULL, device)

/** Move the leaves into one arena, and lock the dict if that is a segment or file. Nested dicts and
 *  stack members keep their handles. Moving a sub-dict moves its parent.
 *
 *  When a row-major leaf moves to a segment, a file or pinned memory, the views, shallow copies,
 *  tensors and plans that refer to it *follow*: they use the new memory. In any other case, and for
 *  non-tensor entries, they become *stale*: they read the old values, and a write is TDICT_E_STATE.
 *  Raw pointers do not follow, so get them again. If @p td has only a part of a leaf, that part is
 *  copied, and only the views of @p td follow.
 *
 *  Keys that are bound to the same leaf still share it after the move, except in a file. Moving
 *  such a dict to a named segment is TDICT_E_STATE.
 *
 *  Leaves that already have this backing and device stay where they are, so a dict made of views of
 *  a shared dict goes on aliasing it. Leaves in shm or a file are never moved, since other
 *  processes may be using them. So asking for another backing, or for a name, mode or
 *  `non_tensor_bytes` afterwards, is TDICT_E_STATE; use tdict_clone() instead. */
TDICT_API tdict_status tdict_move_(tdict *td, const tdict_place *place);

/** tdict_move_() to a segment. If /dev/shm is full and @p name is NULL, shared memory outside
 *  /dev/shm is used. */
TDICT_API tdict_status tdict_share_memory_(tdict *td, const char *name);

/** tdict_move_() to a new native file, which is one file and not a directory. */
TDICT_API tdict_status tdict_memmap_(tdict *td, const char *path);

/** Where the leaves are; TDICT_MIXED if they differ. */
TDICT_API tdict_backing tdict_backing_of(const tdict *td);
TDICT_API bool tdict_is_shared(const tdict *td); /**< The backing is TDICT_SHM. */
TDICT_API bool tdict_is_memmap(const tdict *td); /**< The backing is TDICT_FILE. */

/** Wait until the values of file-backed leaves are on disk. TDICT_E_STATE if the file or directory
 *  has been removed or replaced since it was mapped, as its path then no longer shows this dict. A
 *  file that was only renamed is flushed under its new name. */
TDICT_API tdict_status tdict_flush(const tdict *td);

/** Prefault the leaves that are in shm, so that this process takes no page faults when it first
 *  touches them. A forked child has to prefault for itself. */
TDICT_API tdict_status tdict_populate(const tdict *td);

/** @name Reaching a dict from an unrelated process
 *  The result is locked, and has the structure that the dict had when its arena was made.
 *  @{ */

/** Map the segment called @p name. It must belong to this user, to root, or to one of this user's
 *  groups. */
TDICT_API tdict_status tdict_attach(const char *name, tdict_access access, tdict **out);

/** Map the segment or native file behind @p fd, which stays the caller's. */
TDICT_API tdict_status tdict_attach_fd(int fd, tdict_access access, tdict **out);

/** The descriptor of the segment or native file that holds @p td. It belongs to the dict.
 *  TDICT_E_STATE unless attaching to the descriptor would give exactly @p td, and not, say, its
 *  parent. For a file, the first call reopens it, so it must still have a path at that time. */
TDICT_API tdict_status tdict_fd(const tdict *td, int *out);

/** Pass tdict_fd() over a connected Unix socket. Raises no SIGPIPE. */
TDICT_API tdict_status tdict_send_fd(const tdict *td, int socket);

/** Receive what tdict_send_fd() sent, and attach to it. Blocks as the socket does. */
TDICT_API tdict_status tdict_receive_fd(int socket, tdict_access access, tdict **out);

/** The library may add fields. */
typedef struct tdict_segment_info {
    const char *name;
    int64_t bytes; /**< The memory that it takes. */
    bool in_use;   /**< Some process has it open. */
} tdict_segment_info;

/** Call @p visit on each of this user's named segments: dicts, replay buffers, queues and boards.
 */
TDICT_API tdict_status tdict_shm_list(void (*visit)(const tdict_segment_info *segment,
                                                    void *context),
                                      void *context);

/** A read-only descriptor of the segment called @p name, for the caller to close. Unlike attaching
 *  by name, this does not count as using the segment, and nor does attaching to the descriptor. So
 *  a monitor keeps nobody from replacing or sweeping a segment whose users have died. */
TDICT_API tdict_status tdict_shm_observe(const char *name, int *fd);

/** Later releases may add kinds. */
typedef enum tdict_segment_kind {
    TDICT_DICT_SEGMENT = 0,
    TDICT_REPLAY_SEGMENT = 1,
    TDICT_QUEUE_SEGMENT = 2,
    TDICT_BOARD_SEGMENT = 3
} tdict_segment_kind;

/** What the segment or native file behind @p fd holds, and so which call attaches to it.
 *  TDICT_E_FORMAT if it is none of these. */
TDICT_API tdict_status tdict_segment_kind_of(int fd, tdict_segment_kind *out);

/** Remove this user's named segments that no process has open, as when their creators were killed.
 *  @param removed  Receives their number; may be NULL. */
TDICT_API tdict_status tdict_shm_sweep(size_t *removed);

/** @} */

TDICT_END_DECLS

#endif
