/* Reading a simulator's definition. */
#ifndef TDI_IPC_ENV_DEFINITION_H
#define TDI_IPC_ENV_DEFINITION_H

#include "base/error.h"

#include <tdict/env_pool.h>

#define TDI_EACH_SPACE(it, list)                                                                   \
    for (__typeof__(*(list)) *(it) = (list); (it) < (list) + TDICT_MAX_SPACES && (it)->dtype;      \
         (it)++)

tdict_status tdi_env_check(const tdict_env *env);

tdict_shape tdi_space_shape(const tdict_space *space);
int64_t tdi_space_elements(const tdict_space *space);

/* Its leaf in the pool's dict, under `group`. It lasts for the enclosing block. */
#define TDI_SPACE_KEY(group, space)                                                                \
    ((tdict_key){(space)->name ? 2 : 1, (const char *const[]){group, (space)->name}, NULL})

static inline double tdi_space_low(const tdict_space *space, int64_t element)
{
    return space->lows ? space->lows[element] : space->low;
}

static inline double tdi_space_high(const tdict_space *space, int64_t element)
{
    return space->highs ? space->highs[element] : space->high;
}

#endif
