/* Reading the accounts of a pool's workers, from its owner or from any process of the same user.
 *
 * The control block has no name in /dev/shm, where a kill would leave it. Instead the owner of a
 * named pool binds an abstract socket whose address says where the block is: a process id and a
 * descriptor. An observer finds the address in /proc/net/unix and the block in /proc/PID/fd. Nobody
 * connects to the socket, so the owner has nothing to do, and may as well be stopped. */
#include "base/opts.h"
#include "base/random.h"
#include "ipc/pool/pool.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

/* After the user id come the process id, the descriptor and the pool's id. */
#define ADDRESS_START "tdict/%u/at/"

enum { PROC_PATH_BYTES = 64 };

tdict_status tdi_pool_advertise(tdict_pool *pool, const char *name)
{
    tdi_pool_control *control = pool->control;
    snprintf(control->name, sizeof control->name, "%s", name);
    control->id = tdi_entropy();
    struct sockaddr_un at = {.sun_family = AF_UNIX};
    int length = snprintf(at.sun_path + 1, sizeof at.sun_path - 1, ADDRESS_START "%d/%d/%" PRIu64,
                          geteuid(), getpid(), pool->ownership.fd, control->id);
    if (tdi_private_open(&pool->advert, socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) &&
        !bind(pool->advert.fd, (struct sockaddr *)&at,
              (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length)))
        return TDICT_OK;
    return tdi_fail_os(errno, "cannot make pool '%s' known", name);
}

/* What the kernel knows of a process overrules what was last noted of it. */
static tdict_worker_state actual_state(pid_t pid, tdict_worker_state noted)
{
    if (pid <= 0 || noted == TDICT_WORKER_DEAD)
        return noted;
    char path[PROC_PATH_BYTES], line[128] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    TDI_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    const char *name_end =
        fd >= 0 && read(fd, line, sizeof line - 1) > 0 ? strrchr(line, ')') : NULL;
    if (!name_end)
        return kill(pid, 0) && errno == ESRCH ? TDICT_WORKER_DEAD : noted;
    switch (name_end[2]) {
    case 'T':
    case 't':
        return TDICT_WORKER_STOPPED;
    case 'X':
    case 'Z':
        return TDICT_WORKER_DEAD;
    default:
        return noted;
    }
}

/* The time counts only if the same task was still running after it was read. */
static double busy_seconds(const tdi_account *account, bool alive)
{
    int64_t origin = alive ? account->origin : 0, now = tdi_now();
    return 1e-9 * (origin && origin == account->origin ? (double)now - (double)origin
                                                       : (double)account->busy);
}

static tdict_worker_info describe(const tdi_pool_control *control, int worker)
{
    const tdi_mailbox *box = &control->boxes[worker];
    const tdi_account *account = &box->account;
    pid_t pid = box->pid;
    tdict_worker_state state = actual_state(pid, account->state);
    bool alive = state != TDICT_WORKER_DEAD;
    return (tdict_worker_info){.struct_size = sizeof(tdict_worker_info),
                               .state = state,
                               .pid = alive ? pid : 0,
                               .tasks = account->tasks,
                               .restarts = account->restarts,
                               .busy_seconds = *control->name ? busy_seconds(account, alive) : -1};
}

tdict_status tdict_pool_describe(const tdict_pool *pool, int worker, tdict_worker_info *out)
{
    TDI_REQUIRE(pool);
    TDI_REQUIRE(out);
    TDI_TRY(TDI_SIZE_CHECK(out, busy_seconds));
    TDI_TRY(tdi_pool_check_number(pool, worker));
    tdict_worker_info known = describe(pool->control, worker);
    tdi_opts_write(out, &known, sizeof known);
    return TDICT_OK;
}

const char *tdict_worker_state_name(tdict_worker_state state)
{
    static const char *const names[] = {"vacant", "starting", "idle", "busy", "stopped", "dead"};
    return (size_t)state < TDI_COUNT(names) ? names[state] : "unknown";
}

typedef struct advert {
    long pid, fd;
    uint64_t id;
} advert;

static bool parse_advert(char *line, advert *out)
{
    char start[PROC_PATH_BYTES];
    int length = snprintf(start, sizeof start, " @" ADDRESS_START, geteuid());
    char *at = strstr(line, start);
    if (!at)
        return false;
    out->pid = strtol(at + length, &at, 10);
    out->fd = *at == '/' ? strtol(at + 1, &at, 10) : -1;
    out->id = *at == '/' ? strtoull(at + 1, &at, 10) : 0;
    return *at == '\n';
}

/* Anyone can bind an address, and the descriptor may be something else by now. Opening a pipe or a
 * device has effects, so O_PATH comes first. Returns -1 unless it could be a control block. */
static int open_block(const advert *found)
{
    char path[PROC_PATH_BYTES];
    struct stat file;
    snprintf(path, sizeof path, "/proc/%ld/fd/%ld", found->pid, found->fd);
    TDI_AUTO_CLOSE int place = open(path, O_PATH | O_CLOEXEC);
    if (place < 0 || fstat(place, &file) || !S_ISREG(file.st_mode) || file.st_nlink ||
        file.st_uid != geteuid() || file.st_size < (off_t)sizeof(tdi_pool_control))
        return -1;
    snprintf(path, sizeof path, "/proc/self/fd/%d", place);
    return open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
}

/* A copy of all that a visitor is told, so that nothing is mapped while it runs. */
typedef struct snapshot {
    tdict_pool_info info;
    char name[TDI_POOL_NAME_BYTES + 1];
    const tdict_worker_info *pointers[TDICT_MAX_WORKERS];
    tdict_worker_info workers[TDICT_MAX_WORKERS];
} snapshot;

/* It has no workers if the pool has gone, or is not one that this release can read. */
static tdict_status take_snapshot(const advert *found, snapshot *out)
{
    out->info.worker_count = 0;
    TDI_AUTO_CLOSE int fd = open_block(found);
    if (fd < 0)
        return TDICT_OK;
    TDI_AUTO_STORAGE tdi_storage *block = NULL;
    TDI_TRY(tdi_file_attach(fd, TDICT_READ_ONLY, TDICT_SHM, &block));
    const tdi_pool_control *control = (const tdi_pool_control *)block->base;
    int count = control->workers;
    if (control->version != TDI_POOL_CONTROL_VERSION || control->id != found->id || count < 1 ||
        count > TDICT_MAX_WORKERS || block->size < tdi_control_bytes(count))
        return TDICT_OK;
    snprintf(out->name, sizeof out->name, "%.*s", TDI_POOL_NAME_BYTES, control->name);
    for (int worker = 0; worker < count; worker++) {
        out->workers[worker] = describe(control, worker);
        out->pointers[worker] = &out->workers[worker];
    }
    pid_t owner = (pid_t)found->pid;
    out->info = (tdict_pool_info){.name = out->name,
                                  .id = found->id,
                                  .bytes = block->size,
                                  .owner = owner,
                                  .owner_is_stopped = actual_state(owner, TDICT_WORKER_IDLE) ==
                                                      TDICT_WORKER_STOPPED,
                                  .worker_count = count,
                                  .workers = out->pointers};
    return TDICT_OK;
}

tdict_status tdict_pool_list(void (*visit)(const tdict_pool_info *pool, void *context),
                             void *context)
{
    TDI_REQUIRE(visit);
    TDI_AUTO_FREE snapshot *pool = malloc(sizeof *pool);
    if (!pool)
        return tdi_no_memory();
    FILE *sockets = fopen("/proc/net/unix", "re");
    if (!sockets)
        return tdi_fail_os(errno, "cannot read /proc/net/unix, which lists the pools");
    tdict_status status = TDICT_OK;
    advert found;
    for (char line[256]; !status && fgets(line, sizeof line, sockets);)
        if (parse_advert(line, &found) && !(status = take_snapshot(&found, pool)) &&
            pool->info.worker_count)
            visit(&pool->info, context);
    fclose(sockets);
    return status;
}
