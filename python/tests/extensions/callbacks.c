/* A pool's callbacks. The context is a factor, or after `start` a number of the worker's own. */
#include <stdio.h>
#include <stdlib.h>
#include <tdict/tdict.h>

tdict_task_fn start, fill;
void stop(tdict_task *task);

tdict_status start(tdict_task *task)
{
    static double own;
    if (!task->context)
        return tdict_task_fail(task, "there is no factor");
    own = *(double *)task->context + task->worker;
    task->context = &own;
    return TDICT_OK;
}

tdict_status fill(tdict_task *task)
{
    if (task->command == -1)
        abort();
    if (task->command == -2)
        return tdict_task_fail(task, "no command %d", (int)task->command);
    double value = *(double *)task->context * (double)task->command;
    return tdict_fill_(task->dicts[task->dict_count - 1], TDICT_KEY("x"), tdict_real(value));
}

void stop(tdict_task *task)
{
    printf("stopped with %g\n", *(double *)task->context);
}
