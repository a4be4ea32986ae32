/** @file
 * Running a simulator (env.h) in a pool.
 *
 * The pool is an ordinary one, whose commands are those below. So pool.h tells how to step all
 * workers or some, how a crash is reported, and how to restart a worker. A restarted worker's
 * environments need a reset, and so do those of a task in which the simulator failed.
 *
 * The pool's dict has a row for each environment:
 *
 * | Key | Holds |
 * |---|---|
 * | "observation", "action", "info" | A leaf for a lone space without a name, or else a dict |
 * | "reward", "terminated", "truncated" | Float64 and bools, which a reset zeroes |
 * | "seed" | The uint64 that the next episode follows from. Each reset replaces it |
 * | "selected" | The bools for TDICT_ENV_SELECTED |
 * | "final_observation", "final_info" | With TDICT_AUTORESET_SAME_STEP, an ended episode's last |
 */
#ifndef TDICT_ENV_POOL_H
#define TDICT_ENV_POOL_H

#include <tdict/env.h>
#include <tdict/pool.h>

TDICT_BEGIN_DECLS

/** The commands. */
enum {
    TDICT_ENV_STEP = 0,
    TDICT_ENV_RESET = 1,
    TDICT_ENV_SELECTED = 2, /**< Add it to either, to leave out rows that are not "selected". */
    /** Call the simulator's `close`. Releasing the pool does too, but gives it only a second. */
    TDICT_ENV_CLOSE = 4
};

/** When an episode that has ended gives way to the next, as in Gymnasium. */
typedef enum tdict_autoreset {
    TDICT_AUTORESET_NEXT_STEP = 0, /**< The next step resets it, and ignores its action. */
    TDICT_AUTORESET_SAME_STEP = 1, /**< The step that ends it gives the next one's observation. */
    TDICT_AUTORESET_DISABLED = 2   /**< A step fails until it is reset. */
} tdict_autoreset;

typedef struct tdict_env_pool_opts {
    uint32_t struct_size;
    int workers; /**< 0 is one for each CPU. There are never more than environments. */
    tdict_autoreset autoreset;
    uint64_t seed;      /**< Row i of "seed" starts as this plus i. */
    const char *config; /**< For the simulator; may be NULL. */
} tdict_env_pool_opts;

/** Read and check the definition in the shared library at @p path, which is not searched for. Only
 *  other processes load the library, so the result's functions are not for the caller. Its pools
 *  keep to this build of the file, and a later call gives whichever is there then. */
TDICT_API tdict_status tdict_env_load(const char *path, tdict_env **out);

/** NULL is fine. */
TDICT_API void tdict_env_release(tdict_env *env);

/** Make the shared dict for @p count environments, and a pool that has opened them.
 *  @param env  From tdict_env_load(), or this program's own. It must outlive the pool. */
TDICT_API tdict_status tdict_env_pool_new(const tdict_env *env, int64_t count,
                                          const tdict_env_pool_opts *opts, double timeout,
                                          tdict **data, tdict_pool **pool);

TDICT_END_DECLS

#endif
