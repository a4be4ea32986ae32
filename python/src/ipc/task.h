/* Python callables as workers. The context of each callback is a Task, whose Python subclass has
 * the methods _enter, _start, _run and _stop. Each returns None, or the text of its failure. */
#ifndef PYTDICT_IPC_TASK_H
#define PYTDICT_IPC_TASK_H

#include "dict/dict.h"

extern PyTypeObject *task_type;

tdict_status task_start(tdict_task *task);
tdict_status task_run(tdict_task *task);
void task_stop(tdict_task *task);
void task_at_fork(tdict_fork_stage stage, void *task);

#endif
