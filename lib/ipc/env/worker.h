/* A worker that steps a block of a simulator's environments. */
#ifndef TDI_IPC_ENV_WORKER_H
#define TDI_IPC_ENV_WORKER_H

#include "ipc/env/definition.h"

/* The pool's context. */
typedef struct tdi_env_setup {
    const tdict_env *env;
    tdict_autoreset autoreset;
    char config[];
} tdi_env_setup;

/* The pool's hooks. */
tdict_status tdi_env_open(tdict_task *task);
tdict_status tdi_env_run(tdict_task *task);
void tdi_env_close(tdict_task *task);

#endif
