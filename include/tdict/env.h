/** @file
 * What a simulator defines to be a vector environment.
 *
 * A simulator is a shared library that defines #tdict_environment. It calls nothing in libtdict,
 * and need not link to it. pytdict's `VectorEnv.from_library` and env_pool.h run it, and take care
 * of processes, seeds, time limits and automatic resets.
 */
#ifndef TDICT_ENV_H
#define TDICT_ENV_H

#include <tdict/types.h>

#define TDICT_ENV_VERSION 1 /**< Of the structs here. Later releases run every earlier one. */
#define TDICT_MAX_SPACES 16
#define TDICT_MAX_SPACE_RANK 6

TDICT_BEGIN_DECLS

/** One array of an environment's observation, action or info. In Gymnasium it is a Box, or if it is
 *  discrete a Discrete or a MultiDiscrete. */
typedef struct tdict_space {
    const char *name;  /**< Its key in a Dict. It may be NULL in a lone observation or action. */
    tdict_dtype dtype; /**< Bool, an integer, float16, float32 or float64. */
    int64_t shape[TDICT_MAX_SPACE_RANK]; /**< It ends at the first 0, so none is a scalar. */
    /** Each element is a choice from `low` to `high`, and is TDICT_INT64. An action outside that
     *  range is refused before the simulator sees it. */
    bool discrete;
    double low, high;           /**< Inclusive. Unless it is discrete, two zeros mean no bounds. */
    const double *lows, *highs; /**< In place of those two, a bound for each element. */
} tdict_space;

/** The environments of one process. Each array has a row for each of them, and is row-major. */
typedef struct tdict_env_block {
    void *state; /**< Yours to set. It starts as `state_size` zeroed bytes for each row, or NULL. */
    const char *config; /**< The user's text, or "". */
    int64_t count;      /**< How many environments there are here. */
    int64_t first;      /**< The number of row 0 among those of all processes. */
    /** For `reset`: 64 random bits. Draw all of the episode's random numbers from them, and a run
     *  then repeats with any number of processes. */
    const uint64_t *seed;
    const void *action[TDICT_MAX_SPACES]; /**< For `step`, in the order of the spaces. */
    void *observation[TDICT_MAX_SPACES];  /**< `reset` and `step` write all of it. */
    void *info[TDICT_MAX_SPACES];         /**< This and the rest are zeroed before each call. */
    double *reward;
    bool *terminated, *truncated;
} tdict_env_block;

/** Each function returns NULL, or the reason why it failed. That text is copied at once. */
typedef struct tdict_env {
    int version; /**< TDICT_ENV_VERSION. */
    /** Each list ends at the first space without a dtype. `info` may be empty. */
    tdict_space observation[TDICT_MAX_SPACES], action[TDICT_MAX_SPACES], info[TDICT_MAX_SPACES];
    int64_t max_episode_steps; /**< An episode is truncated at this length; 0 for no limit. */
    size_t state_size;
    /** Once in each process, before the others. It may be NULL. */
    const char *(*open)(tdict_env_block *block);
    /** Start an episode in each row from @p begin up to @p end, and touch no other row. */
    const char *(*reset)(tdict_env_block *block, int64_t begin, int64_t end);
    /** Take one step in each of those rows. They are all in an episode that has not ended. */
    const char *(*step)(tdict_env_block *block, int64_t begin, int64_t end);
    /** When the process is told to end, if `open` did not fail. It may be NULL. */
    void (*close)(tdict_env_block *block);
} tdict_env;

/** The simulator defines this. */
extern TDICT_API const tdict_env tdict_environment;

TDICT_END_DECLS

#if defined(__cpp_exceptions) && __cplusplus >= 201703L
extern "C++" {
#include <exception>
#include <string>

/** For C++: `tdict_env_catch<step>` makes an `open`, `reset` or `step` from a function that returns
 *  nothing and may throw. The exception's text becomes the reason. */
template <auto function, typename... Rows>
const char *tdict_env_catch(tdict_env_block *block, Rows... rows) noexcept
{
    static std::string reason;
    try {
        function(block, rows...);
        return nullptr;
    } catch (const std::exception &failure) {
        reason = failure.what();
        return reason.c_str();
    }
}
}
#endif

#endif
