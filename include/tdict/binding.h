/** @file
 * For bindings to other languages. A C program needs none of this.
 *
 * These calls are for a language such as Python, which has a global interpreter lock (GIL), arrays
 * that hold bare addresses, objects that outlive the interpreter, and libraries of its own that
 * read and write the same files.
 */
#ifndef TDICT_BINDING_H
#define TDICT_BINDING_H

#include <tdict/bag.h>
#include <tdict/index.h>
#include <tdict/ipc.h>
#include <tdict/pool.h>
#include <tdict/stateful.h>

TDICT_BEGIN_DECLS

/** @name Releasing a GIL
 *  The GIL is what keeps other threads from changing a dict's structure. These calls are made with
 *  it held, and release it only while they copy or wait, when the structure no longer matters.
 *  @{ */

typedef struct tdict_gil {
    void *(*release)(void);
    void (*acquire)(void *released); /**< Gets what `release` returned. */
} tdict_gil;

/** Releasing a GIL is worth it for a copy of this many bytes, some 50 µs of work. */
#define TDICT_LARGE_COPY (1 << 20)

/** An estimate of the bytes under @p key, which may be TDICT_ROOT, for deciding whether to release
 *  a GIL. It is INT64_MAX if some are on a GPU, and 0 if there is no such key. Unlike
 *  tdict_bytes(), it looks at no other entry. */
TDICT_API int64_t tdict_copy_cost(const tdict *td, tdict_key key);

/** tdict_set_at_(), or with no @p index tdict_set_(), releasing @p gil for a large copy.
 *  @param flags  0 or TDICT_SAFE_CAST. */
TDICT_API tdict_status tdict_set_nogil_(tdict *td, tdict_key key, const tdict_array *value,
                                        const tdict_idx *index, uint32_t flags,
                                        const tdict_gil *gil);

/** tdict_update_at_(), or with no @p index tdict_update_(), releasing @p gil for a large copy.
 *  Missing keys are added before the copy, and stay if the copy then fails on a GPU.
 *  @param flags  Those of tdict_update_() or tdict_update_at_(), and TDICT_SAFE_CAST. */
TDICT_API tdict_status tdict_update_nogil_(tdict *td, const tdict *src, const tdict_idx *index,
                                           uint32_t flags, const tdict_gil *gil);

/** tdict_pool_run(), releasing @p gil once it has checked the pool's dicts. */
TDICT_API tdict_status tdict_pool_run_nogil(tdict_pool *pool, int64_t command, double timeout,
                                            const tdict_gil *gil);

/** The pool's own shallow copy of @p td, borrowed; NULL unless @p td is one of the pool's dicts and
 *  is unchanged. No other thread can change that copy, so it may be passed to tdict_pool_map()
 *  without the GIL. */
TDICT_API tdict *tdict_pool_own_copy(const tdict_pool *pool, const tdict *td);

/** @}
 *  @name Noticing changes
 *  @{ */

/** A number that grows whenever the structure of @p td, or of a dict in it, changes. */
TDICT_API uint64_t tdict_structure_version(const tdict *td);

typedef struct tdict_json_version {
    int64_t opaque[2 * TDICT_MAX_RANK + 4];
} tdict_json_version;

/** Get a version of a non-tensor entry, for caching its decoded value. If memcmp() finds two
 *  versions equal, tdict_get_json() gave the same result at both. Returns false if changes cannot
 *  be detected, as in shm or a lazy stack. */
TDICT_API bool tdict_json_version_of(const tdict *td, tdict_key key, tdict_json_version *out);

/** Make an IPC handle whose bytes are only to be compared, not sent, so that no file has to be
 *  opened. Two dicts that have the same keys over the same segments and files give equal bytes. */
TDICT_API tdict_status tdict_ipc_handle_to_compare(const tdict *td, tdict_ipc_handle **out);

/** @}
 *  @name Arrays that hold a bare address
 *  @{ */

/** The piece of memory that a tensor lies in. */
typedef struct tdict_storage_info {
    const void *id; /**< The same for all tensors of one storage, while any of them lasts. */
    void *data;     /**< Where it starts. */
    tdict_backing backing;
    bool shared;          /**< Writes to it reach other processes. */
    bool can_move;        /**< If not, there is no need to watch arrays over it. */
    bool borrowed;        /**< It came from tdict_tensor_wrap() or tdict_tensor_from_dlpack(). */
    uint64_t reserved[2]; /**< Zeros: room for later releases. */
} tdict_storage_info;

/** All zeros for NULL. */
TDICT_API tdict_storage_info tdict_tensor_storage(const tdict_tensor *tensor);

/** Get an address to give to a library that has no read-only arrays, such as PyTorch. It is valid
 *  as long as the tensor, and for a writable tensor it is the tensor's own.
 *
 *  For a read-only segment or file, the address is in a second, copy-on-write mapping, so that a
 *  write by mistake neither crashes nor changes the original. A page that has been written no
 *  longer shows other processes' writes. A leaf of a memmap directory whose file has been removed
 *  is copied once instead. Private and wrapped memory gets no second mapping, so a write does
 *  change it; if such memory is write-protected, the call is TDICT_E_NO_VIEW. */
TDICT_API tdict_status tdict_tensor_cow_alias(const tdict_tensor *tensor, void **data);

/** Callbacks that tell a binding which of its arrays point at memory that a leaf has moved out of,
 *  so that it can make them read-only. A process may have only one watcher, which must last as long
 *  as the process. The callbacks run only inside tdict_watch_array() and
 *  tdict_poll_watched_arrays(), which one thread at a time may call. */
typedef struct tdict_watcher {
    bool (*is_alive)(void *array); /**< Whether the program still has the array. */
    /** Called once, when the watch on @p array ends. If @p moved, the array is still alive but its
     *  leaf has moved, so writes to it would be lost. */
    void (*end)(void *array, bool moved);
} tdict_watcher;

/** Watch an array over the memory of @p tensor. `end` will be called, unless this call fails.
 *  @param array         Passed to the callbacks; typically a weak reference.
 *  @param owns_tensor   True if the array keeps @p tensor alive and nothing else uses that handle.
 *                       Without this, a move of only a part of the leaf is not noticed. */
TDICT_API tdict_status tdict_watch_array(const tdict_watcher *watcher, void *array,
                                         tdict_tensor *tensor, bool owns_tensor);

/** Run the watcher's callbacks for the moves that any thread has made. It is cheap if there were
 *  none. */
TDICT_API void tdict_poll_watched_arrays(void);

/** Call @p visit on the payload of @p stateful and of each tensor that is tied to it. */
TDICT_API void tdict_stateful_visit_tied(const tdict_stateful *stateful,
                                         void (*visit)(const tdict_tensor *payload, void *context),
                                         void *context);

/** Call @p visit on each payload, or only on those that tdict_ledger_place() has to bring to the
 *  device. This lets a binding check that a move would leave none of the program's arrays pointing
 *  at the old memory. */
TDICT_API void tdict_ledger_visit(const tdict_ledger *ledger, bool only_incoming,
                                  void (*visit)(const tdict_tensor *payload, void *context),
                                  void *context);

/** @}
 *  @name Moving a copy of a dict
 *  To move a dict without holding the GIL, call tdict_move_alone_() on a shallow copy of it, and
 *  then tdict_take_leaves_() with the GIL held.
 *  @{ */

/** tdict_move_(), but views and tensors do not follow: they keep the old memory, and stay
 *  writable. */
TDICT_API tdict_status tdict_move_alone_(tdict *td, const tdict_place *place);

/** tdict_pin_memory_(), but views and tensors do not follow, as in tdict_move_alone_(). */
TDICT_API tdict_status tdict_pin_alone_(tdict *td);

/** tdict_update() from @p moved, which must have the same keys, and take its metadata too.
 *  @p td may be locked, but may be neither a sub-dict nor part of a locked dict. Afterwards all of
 * it is locked if @p td itself was, and otherwise none of it; so lock it after a move to shm or a
 * file. If @p alone is false, @p moved must have the same values too, and views of @p td follow as
 * in tdict_move_(). */
TDICT_API tdict_status tdict_take_leaves_(tdict *td, const tdict *moved, bool alone);

/** Replace the cache's table with @p table, as when the old one was a shallow copy of a dict that
 *  has since changed. The next call on the cache checks that the new table fits. */
TDICT_API tdict_status tdict_cache_set_table(tdict_cache *cache, tdict *table);

/** The same for a bag that has no cache. */
TDICT_API tdict_status tdict_bag_set_table(tdict_bag *bag, tdict *table);

/** @}
 *  @name Rows that another library has flattened
 *  @{ */

/** A shallow copy of @p td that replay buffers and loaders take for a range of a tdict_view() that
 *  flattens [envs, @p steps]. Its first row is step @p first of an environment. */
TDICT_API tdict_status tdict_as_flattened(const tdict *td, int64_t steps, int64_t first,
                                          tdict **out);

/** @}
 *  @name Saving with another library
 *  @{ */

/** Writes files into @p directory, which is new and empty. If it returns any status but TDICT_OK,
 *  the files are discarded. */
typedef tdict_status tdict_fill_directory_fn(const char *directory, void *context);

/** Have @p fill write a memmap directory, and put that at @p path as safely as tdict_save() would.
 *  To keep a file that is already under @p path, @p fill makes an empty directory with that file's
 *  name. */
TDICT_API tdict_status tdict_replace_directory(const char *path, tdict_fill_directory_fn *fill,
                                               void *context);

/** Call @p fill on a temporary directory beside @p path, from which a file can be renamed into
 *  place. The directory is removed afterwards. If the process is killed first, the next such call
 *  removes it. */
TDICT_API tdict_status tdict_with_temp_directory(const char *path, tdict_fill_directory_fn *fill,
                                                 void *context);

/** Call this before another library reads the directory at @p path. It finishes a save there whose
 *  process was killed, or waits for one that is under way. tdict_open() does this by itself.
 *  @param found  Receives whether there was such a save; may be NULL. */
TDICT_API tdict_status tdict_finish_save(const char *path, bool *found);

/** @}
 *  @name Ending without releasing every handle
 *  @{ */

/** Remove the names of the segments that this process made, as releasing them would. */
TDICT_API void tdict_shm_remove_own_names(void);

/** Leave @p cache out of the write-back at exit(), which comes after the interpreter has gone. */
TDICT_API void tdict_cache_skip_at_exit(tdict_cache *cache);

/** Write back for the last time and make the slots read-only, even if bags still keep the cache.
 *  Unlike tdict_cache_release(), it can report a failure. The cache must still be released
 *  afterwards. */
TDICT_API tdict_status tdict_cache_close(tdict_cache *cache);

/** @} */

TDICT_END_DECLS

#endif
