/* Making the dict and the pool for a simulator. */
#include "ipc/pool/pool.h"

#include "base/opts.h"
#include "dict/core/handle.h"
#include "ipc/env/worker.h"

#include <inttypes.h>

static tdict_status add_spaces(tdict *td, const char *group, const tdict_space *list)
{
    TDI_EACH_SPACE (space, list)
        TDI_TRY(tdict_add(td, TDI_SPACE_KEY(group, space), space->dtype, tdi_space_shape(space)));
    return TDICT_OK;
}

static tdict_status add_leaves(tdict *td, const tdict_env *env, tdict_autoreset autoreset)
{
    TDI_TRY(add_spaces(td, "observation", env->observation));
    TDI_TRY(add_spaces(td, "action", env->action));
    TDI_TRY(add_spaces(td, "info", env->info));
    TDI_TRY(tdict_add(td, TDICT_KEY("reward"), TDICT_FLOAT64, TDICT_NO_DIMS));
    TDI_TRY(tdict_add(td, TDICT_KEY("terminated"), TDICT_BOOL, TDICT_NO_DIMS));
    TDI_TRY(tdict_add(td, TDICT_KEY("truncated"), TDICT_BOOL, TDICT_NO_DIMS));
    TDI_TRY(tdict_add(td, TDICT_KEY("seed"), TDICT_UINT64, TDICT_NO_DIMS));
    TDI_TRY(tdict_add(td, TDICT_KEY("selected"), TDICT_BOOL, TDICT_NO_DIMS));
    if (autoreset != TDICT_AUTORESET_SAME_STEP)
        return TDICT_OK;
    TDI_TRY(add_spaces(td, "final_observation", env->observation));
    return add_spaces(td, "final_info", env->info);
}

static tdict_status start(const tdict_env *env, tdict *td, const tdict_env_pool_opts *opts,
                          double timeout, tdict_pool **out)
{
    const char *config = opts->config ? opts->config : "";
    TDI_AUTO_FREE tdi_env_setup *setup = malloc(sizeof *setup + strlen(config) + 1);
    if (!setup)
        return tdi_no_memory();
    *setup = (tdi_env_setup){env, opts->autoreset};
    stpcpy(setup->config, config);
    int workers = opts->workers ? opts->workers : tdi_usable_cpus();
    TDI_TRY(tdict_pool_new(
        TDICT_OPTS(tdict_pool_opts, .workers = (int)TDI_MIN(workers, tdict_batch_size(td).dims[0]),
                   .dicts = &td, .dict_count = 1, .init = tdi_env_open, .run = tdi_env_run,
                   .exit = tdi_env_close, .context = setup),
        timeout, out));
    (*out)->own_context = TDI_TAKE(setup);
    return TDICT_OK;
}

tdict_status tdict_env_pool_new(const tdict_env *env, int64_t count,
                                const tdict_env_pool_opts *opts, double timeout, tdict **data,
                                tdict_pool **pool)
{
    if (pool)
        *pool = NULL;
    TDI_RESULT(data);
    TDI_REQUIRE(pool);
    TDI_REQUIRE(env);
    tdict_env_pool_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, config));
    if (count < 1)
        return tdi_fail(TDICT_E_ARG, "%" PRId64 " environments: expected 1 or more", count);
    if ((unsigned)known.autoreset > TDICT_AUTORESET_DISABLED)
        return tdi_fail(TDICT_E_ARG, "%d is not a tdict_autoreset", known.autoreset);
    TDI_TRY(tdi_env_check(env));
    TDI_AUTO_DICT tdict *td = NULL;
    TDI_TRY(tdict_new(TDICT_SHAPE(count), &td));
    TDI_TRY(add_leaves(td, env, known.autoreset));
    TDI_TRY(tdict_share_memory_(td, NULL));
    uint64_t *seed = tdict_data(td, TDICT_KEY("seed"), TDICT_UINT64);
    for (int64_t row = 0; row < count; row++)
        seed[row] = known.seed + (uint64_t)row;
    TDI_TRY(start(env, td, &known, timeout, pool));
    *data = TDI_TAKE(td);
    return TDICT_OK;
}
