#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

void nap(void)
{
    usleep(500);
}

tdict *new_counted_rows(int64_t rows)
{
    tdict *td;
    OK(tdict_new(TDICT_SHAPE(rows), &td));
    add_ramp(td, VALUE, TDICT_INT64, (tdict_shape){0}, 0);
    return td;
}

tdict *new_shared_rows(int64_t rows)
{
    tdict *td = new_counted_rows(rows);
    OK(tdict_share_memory_(td, NULL));
    return td;
}

void assert_counts_from(const tdict *td, int64_t first)
{
    size_t count;
    double *values = read_values(td, VALUE, &count);
    for (size_t row = 0; row < count; row++)
        REQUIRE(values[row] == (double)first + (double)row, "row %zu is %g, expected %g", row,
                values[row], (double)first + (double)row);
    free(values);
}

script *scripts;

bool map_scripts(const char *path)
{
    size_t bytes = MAX_SCRIPTS * sizeof *scripts;
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return false;
    bool sized = ftruncate(fd, (off_t)bytes) == 0;
    scripts = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return sized && scripts != MAP_FAILED;
}

static void make_scripts(void)
{
    ck_assert(map_scripts(scratch_path(SCRIPTS_FILE)));
}

TCase *add_pool_case(Suite *suite, const char *name)
{
    TCase *tests = add_case(suite, name);
    tcase_add_checked_fixture(tests, make_scripts, NULL);
    return tests;
}

tdict_status suffer(tdict_task *task, mishap what)
{
    switch (what) {
    case EXPLAINS:
        return tdict_task_fail(task, "no level %d", 40 + task->worker);
    case EXPLAINS_AT_LENGTH:
        return tdict_task_fail(task, "%020000d", 0);
    case MISSES_A_KEY:
        return tdict_fill_(task->dicts[0], TDICT_KEY("absent"), tdict_int(0));
    case RETURNS_A_BARE_STATUS:
        return TDICT_E_NO_SPACE;
    case EXITS_WITH_0:
        exit(0);
    case EXITS_WITH_7:
        exit(7);
    case ABORTS:
        prctl(PR_SET_DUMPABLE, 0); /* no core file */
        abort();
    case IS_KILLED:
        raise(SIGKILL);
        break;
    case NO_MISHAP:
        break;
    }
    return TDICT_OK;
}

tdict_status add_command(tdict_task *task)
{
    if (!task->dict_count || !task->rows)
        return TDICT_OK;
    int64_t *values = calloc((size_t)task->rows, sizeof *values);
    if (!values)
        return TDICT_E_NO_MEMORY;
    const tdict_array *array = TDICT_ARRAY(values, TDICT_INT64, TDICT_SHAPE(task->rows));
    tdict_status status = tdict_read(task->dicts[0], VALUE, array);
    for (int64_t row = 0; row < task->rows; row++)
        values[row] += task->command;
    for (size_t i = task->dict_count > 1; !status && i < task->dict_count; i++)
        status = tdict_set_(task->dicts[i], VALUE, array);
    free(values);
    return status;
}

static script *note(const tdict_task *task)
{
    script *own = &scripts[task->worker];
    own->seen = *task;
    own->pid = getpid();
    own->parent = getppid();
    return own;
}

static void stay_while(const script *own, hold where)
{
    while (own->hold == where)
        nap();
}

tdict_status scripted_init(tdict_task *task)
{
    script *own = note(task);
    own->inits++;
    stay_while(own, STUCK_IN_INIT);
    return suffer(task, own->init_mishap);
}

tdict_status scripted_run(tdict_task *task)
{
    script *own = note(task);
    own->begun++;
    stay_while(own, STUCK);
    while (own->hold == HELD_UNTIL_CANCELLED && !tdict_task_cancelled(task))
        nap();
    if (tdict_task_cancelled(task)) {
        own->cancelled++;
        return TDICT_OK;
    }
    tdict_status status = own->mishap ? suffer(task, own->mishap) : add_command(task);
    own->finished++;
    return status;
}

void scripted_exit(tdict_task *task)
{
    script *own = note(task);
    stay_while(own, STUCK_IN_EXIT);
    own->exits++;
}

tdict_pool *new_pool(const tdict_pool_opts *opts)
{
    tdict_pool *pool;
    OK(tdict_pool_new(opts, PATIENCE, &pool));
    return pool;
}

void close_pool(tdict_pool **pool)
{
    tdict_pool_release(*pool);
    *pool = NULL;
}

int receive_one(tdict_pool *pool)
{
    int worker = -1;
    MUST(tdict_pool_receive(pool, 1, PATIENCE, &worker));
    return worker;
}

void assert_failure(const tdict_pool *pool, tdict_failure_info expected)
{
    const tdict_failure_info *failure = tdict_pool_failure(pool);
    ck_assert_ptr_nonnull(failure);
    ck_assert_msg(strstr(failure->text, expected.text), "no \"%s\" in: %.200s", expected.text,
                  failure->text);
    ck_assert_int_eq(failure->worker, expected.worker);
    ck_assert_int_eq(failure->alive, expected.alive);
    ck_assert_int_eq(failure->status, expected.status);
    ck_assert_int_eq(failure->exit_code, expected.exit_code);
    ck_assert_int_eq(failure->signal, expected.signal);
    ck_assert_int_eq(failure->first_row, expected.first_row);
    ck_assert_int_eq(failure->rows, expected.rows);
}

void await_death(const tdict_pool *pool, int worker)
{
    AWAIT(tdict_pool_pid(pool, worker) == 0);
}

void kill_worker(const tdict_pool *pool, int worker)
{
    pid_t pid = tdict_pool_pid(pool, worker);
    ck_assert(pid > 0 && kill(pid, SIGKILL) == 0);
    await_death(pool, worker);
}

char state_of(pid_t pid)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file)
        return 0;
    int found = fscanf(file, "%*s (%*[^)]) %c", &state);
    fclose(file);
    return (char)(found == 1 ? state : 0);
}

/* An orphan may stay a zombie, in a container that has no init. */
bool has_ended(pid_t pid)
{
    char state = state_of(pid);
    return !state || state == 'Z';
}

void stop_process(pid_t pid)
{
    ck_assert(pid > 0 && kill(pid, SIGSTOP) == 0);
    AWAIT(state_of(pid) == 'T');
}

void assert_no_children(void)
{
    REQUIRE(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD, "a child is left");
}

int usable_cpu(int position)
{
    cpu_set_t usable;
    ck_assert_int_eq(sched_getaffinity(0, sizeof usable, &usable), 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &usable) && !position--)
            return cpu;
    return -1;
}
