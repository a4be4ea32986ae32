/* A simulator's shared library. Only workers load it, and the owner has a copy of its definition.
 * In the owner it could never be unloaded: a rebuilt one would get its C++ statics, and overwriting
 * the file would crash the process. */
#ifndef TDI_IPC_ENV_LIBRARY_H
#define TDI_IPC_ENV_LIBRARY_H

#include "ipc/env/definition.h"

/* In a worker: the definition to call. That is `env` itself, unless it is from tdict_env_load(). */
tdict_status tdi_env_resolve(const tdict_env *env, const tdict_env **out);

#endif
