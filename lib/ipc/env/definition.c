#include "ipc/env/definition.h"

#include "base/dtype.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

tdict_shape tdi_space_shape(const tdict_space *space)
{
    int rank = 0;
    while (rank < TDICT_MAX_SPACE_RANK && space->shape[rank])
        rank++;
    return (tdict_shape){rank, space->shape};
}

int64_t tdi_space_elements(const tdict_space *space)
{
    int64_t count = 1;
    for (int dim = 0; dim < tdi_space_shape(space).rank; dim++)
        if (space->shape[dim] < 0 || __builtin_mul_overflow(count, space->shape[dim], &count))
            return -1;
    return count;
}

static bool is_choice(double bound)
{
    return fabs(bound) <= 0x1p53 && bound == floor(bound);
}

static tdict_status check_space(const tdict_space *space)
{
    TDI_TRY(tdi_dtype_check(space->dtype));
    const char *dtype = tdict_dtype_name(space->dtype);
    if (tdi_family_of(space->dtype) > TDI_FLOAT || space->dtype == TDICT_BFLOAT16)
        return tdi_fail(TDICT_E_DTYPE, "a space cannot be %s", dtype);
    if (space->discrete && space->dtype != TDICT_INT64)
        return tdi_fail(TDICT_E_DTYPE, "a discrete space must be int64, not %s", dtype);
    if (space->discrete && !space->low && !space->high && !space->lows && !space->highs)
        return tdi_fail(TDICT_E_ARG, "a discrete space needs its last choice, in 'high'");
    int64_t elements = tdi_space_elements(space);
    if (elements < 0)
        return tdi_fail(TDICT_E_SHAPE, "its shape is negative or too large");
    for (int64_t i = 0; i < (space->lows || space->highs ? elements : 1); i++) {
        double low = tdi_space_low(space, i), high = tdi_space_high(space, i);
        if (!(low <= high) || (space->discrete && !(is_choice(low) && is_choice(high))))
            return tdi_fail(TDICT_E_ARG, "element %" PRId64 " cannot range from %g to %g", i, low,
                            high);
    }
    return TDICT_OK;
}

static tdict_status check_name(const tdict_space *list, const tdict_space *space, bool is_info)
{
    if (!space->name && (is_info || list[1].dtype))
        return tdi_fail(TDICT_E_ARG, "it needs a name");
    for (const tdict_space *earlier = list; earlier < space; earlier++)
        if (strcmp(earlier->name, space->name) == 0)
            return tdi_fail(TDICT_E_ARG, "the name '%s' is taken", space->name);
    return TDICT_OK;
}

static tdict_status check_spaces(const char *group, const tdict_space *list, bool is_info)
{
    if (!list->dtype && !is_info)
        return tdi_fail(TDICT_E_ARG, "'%s' needs a space with a dtype", group);
    int count = 0;
    TDI_EACH_SPACE (space, list) {
        tdict_status status = check_name(list, space, is_info);
        if (status || (status = check_space(space)))
            return tdi_error_prefix("%s[%d]", group, count), status;
        count++;
    }
    for (; count < TDICT_MAX_SPACES; count++)
        if (list[count].name || list[count].shape[0] || list[count].discrete)
            return tdi_fail(TDICT_E_ARG, "%s[%d]: it needs a dtype", group, count);
    return TDICT_OK;
}

tdict_status tdi_env_check(const tdict_env *env)
{
    if (env->version != TDICT_ENV_VERSION)
        return tdi_fail(env->version > 0 ? TDICT_E_UNSUPPORTED : TDICT_E_ARG,
                        "its 'version' is %d, and this release runs TDICT_ENV_VERSION %d",
                        env->version, TDICT_ENV_VERSION);
    if (!env->reset || !env->step)
        return tdi_fail(TDICT_E_ARG, "it needs both 'reset' and 'step'");
    if (env->max_episode_steps < 0)
        return tdi_fail(TDICT_E_ARG, "'max_episode_steps' is negative");
    TDI_TRY(check_spaces("observation", env->observation, false));
    TDI_TRY(check_spaces("action", env->action, false));
    return check_spaces("info", env->info, true);
}
