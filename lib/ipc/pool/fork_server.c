#include "ipc/pool/fork_server.h"

#include "base/noexcept.h"
#include "storage/storage.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <tdict/runtime.h>

/* How long a killed process is given to be gone. */
static const double dying_seconds = 0.5;

/* A request is a worker's number, to spawn it, or the complement of one, to kill it. */
typedef int32_t request;

typedef struct server_state {
    const tdi_worker_template *worker_template;
    tdi_pool_control *control;
    tdi_private_fd *owner, child_signals;
    sigset_t host_mask;
    struct sigaction host_on_child;
    pid_t self, pids[TDICT_MAX_WORKERS];
    int living;
} server_state;

/* Registered last, this runs first, and keeps the application's exit handlers from running. */
static __attribute__((noreturn)) void exit_at_once(int code, void *unused)
{
    (void)unused;
    fflush(NULL);
    _exit(code);
}

/* Ctrl-C is the owner's to act on, and the owner's handlers for the terminating signals must not
 * run here. */
static void set_worker_signals(const server_state *self)
{
    static const int endings[] = {SIGHUP, SIGQUIT, SIGTERM};
    for (size_t i = 0; i < TDI_COUNT(endings); i++)
        if (signal(endings[i], SIG_DFL) == SIG_IGN)
            signal(endings[i], SIG_IGN);
    signal(SIGINT, SIG_IGN);
    sigaction(SIGCHLD, &self->host_on_child, NULL);
    sigprocmask(SIG_SETMASK, &self->host_mask, NULL);
}

static tdict_status pin_to_cpu(const tdi_worker_template *worker_template, int worker)
{
    if (!worker_template->cpus || worker_template->cpus[worker] < 0)
        return TDICT_OK;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(worker_template->cpus[worker], &only);
    if (sched_setaffinity(0, sizeof only, &only))
        return tdi_fail_os(errno, "cannot run on CPU %d", worker_template->cpus[worker]);
    return TDICT_OK;
}

typedef struct fork_notice {
    const tdi_worker_template *worker_template;
    tdict_fork_stage stage;
} fork_notice;

static void call_at_fork(void *context)
{
    const fork_notice *notice = context;
    notice->worker_template->at_fork(notice->stage, notice->worker_template->model.hooks.context);
}

static void notify_fork(const tdi_worker_template *worker_template, tdict_fork_stage stage)
{
    if (worker_template->at_fork)
        tdi_call_noexcept(call_at_fork, &(fork_notice){worker_template, stage});
}

static void fail_to_start(tdi_mailbox *box, tdict_status status)
{
    tdi_record_error(box);
    box->init_status = status;
}

static __attribute__((noreturn)) void run_worker(const server_state *self, int index, int socket)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != self->self)
        _exit(EXIT_FAILURE);
    self->control->boxes[index].pid = getpid();
    char name[16];
    snprintf(name, sizeof name, "tdict-w%d", index % TDICT_MAX_WORKERS);
    prctl(PR_SET_NAME, name);
    on_exit(exit_at_once, NULL);
    set_worker_signals(self);
    tdict_set_interrupt_check(NULL, NULL);
    (void)tdict_set_threads(self->worker_template->threads);
    notify_fork(self->worker_template, TDICT_FORK_IN_WORKER);
    tdi_worker worker = self->worker_template->model;
    worker.index = index;
    worker.socket = socket;
    tdict_status status = pin_to_cpu(self->worker_template, index);
    if (status)
        fail_to_start(&self->control->boxes[index], status);
    else
        status = tdi_worker_main(&worker);
    exit_at_once(status ? EXIT_FAILURE : EXIT_SUCCESS, NULL);
}

static void report_death(server_state *self, int worker, int wait_status)
{
    tdi_mailbox *box = &self->control->boxes[worker];
    tdi_account_stop_clock(&box->account);
    box->account.state = TDICT_WORKER_DEAD;
    box->wait_status = wait_status;
    box->reaped = true;
    tdi_notify_owner(self->control, true);
}

static void spawn(server_state *self, int worker)
{
    int received;
    TDI_PRIVATE_FD(socket);
    tdict_status status = tdi_waiter_poll(&(tdi_waiter){.timeout = TDICT_FOREVER, .quiet = true},
                                          self->owner->fd, POLLIN);
    if (!status)
        status = tdi_socket_receive_fd(self->owner->fd, &received);
    pid_t pid = !status && tdi_private_open(&socket, received) ? tdi_fork_keeping(&socket) : -1;
    if (pid == 0)
        run_worker(self, worker, socket.fd);
    if (pid > 0) {
        self->pids[worker] = pid;
        self->living++;
        return;
    }
    fail_to_start(&self->control->boxes[worker],
                  status ? status : tdi_fail_os(errno, "cannot fork"));
    report_death(self, worker, -1);
}

static void reap(server_state *self)
{
    struct signalfd_siginfo ignored;
    while (read(self->child_signals.fd, &ignored, sizeof ignored) > 0)
        continue;
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;)
        for (int worker = 0; worker < self->control->workers; worker++)
            if (self->pids[worker] == pid) {
                self->pids[worker] = 0;
                self->living--;
                report_death(self, worker, wait_status);
            }
}

static void kill_worker(const server_state *self, int worker)
{
    if (self->pids[worker])
        kill(self->pids[worker], SIGKILL);
}

static void serve_owner(server_state *self)
{
    struct pollfd watched[] = {{.fd = self->owner->fd, .events = POLLIN},
                               {.fd = self->child_signals.fd, .events = POLLIN}};
    for (request asked;;) {
        poll(watched, TDI_COUNT(watched), -1);
        reap(self);
        ssize_t size = recv(self->owner->fd, &asked, sizeof asked, 0);
        if (size == sizeof asked && asked < 0)
            kill_worker(self, ~asked);
        else if (size == sizeof asked)
            spawn(self, asked);
        else if (size >= 0 || (errno != EAGAIN && errno != EINTR))
            return;
    }
}

static void await_worker_exits(server_state *self, double timeout)
{
    tdi_waiter waiter = {.timeout = timeout, .quiet = true};
    while (self->living && !tdi_waiter_poll(&waiter, self->child_signals.fd, POLLIN))
        reap(self);
}

static __attribute__((noreturn)) void run_fork_server(server_state *self)
{
    sigset_t child_only;
    sigemptyset(&child_only);
    sigaddset(&child_only, SIGCHLD);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &self->host_on_child);
    prctl(PR_SET_NAME, "tdict-keeper");
    /* If this process is stopped when the owner dies, nobody else would continue it. */
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    self->self = getpid();
    __fpurge(stdout); /* what another thread has printed since the flush is the owner's to write */
    if (!tdi_private_open(&self->child_signals,
                          signalfd(-1, &child_only, SFD_NONBLOCK | SFD_CLOEXEC)))
        _exit(EXIT_FAILURE);
    serve_owner(self);
    for (int worker = 0; worker < self->control->workers; worker++)
        if (self->pids[worker])
            tdi_stop_workers(self->control, worker, worker + 1);
    await_worker_exits(self, self->worker_template->grace);
    for (int worker = 0; worker < self->control->workers; worker++)
        kill_worker(self, worker);
    await_worker_exits(self, dying_seconds);
    _exit(EXIT_SUCCESS);
}

/* Unflushed output would be written again by each worker. fflush() locks every stream, and a thread
 * that waits for a line of input keeps stdin locked. */
static void flush_output(void)
{
    int locking = __fsetlocking(stdin, FSETLOCKING_BYCALLER);
    fflush(NULL);
    __fsetlocking(stdin, locking);
}

tdict_status tdi_fork_server_start(tdi_fork_server *server,
                                   const tdi_worker_template *worker_template)
{
    TDI_PRIVATE_FD(theirs);
    TDI_TRY(tdi_private_socket_pair(&server->socket, &theirs));
    server_state state = {.worker_template = worker_template,
                          .control = worker_template->model.control,
                          .owner = &theirs};
    notify_fork(worker_template, TDICT_FORK_BEFORE);
    flush_output();
    sigset_t everything;
    sigfillset(&everything);
    pthread_sigmask(SIG_SETMASK, &everything, &state.host_mask);
    server->pid = tdi_fork_keeping(&theirs);
    if (server->pid == 0)
        run_fork_server(&state);
    int error = errno;
    pthread_sigmask(SIG_SETMASK, &state.host_mask, NULL);
    notify_fork(worker_template, TDICT_FORK_IN_OWNER);
    if (server->pid > 0)
        return TDICT_OK;
    tdi_private_close(&server->socket);
    return tdi_fail_os(error, "cannot fork");
}

static bool ask(const tdi_fork_server *server, request asked)
{
    return server->socket.open && send(server->socket.fd, &asked, sizeof asked, MSG_NOSIGNAL) > 0;
}

tdict_status tdi_fork_server_spawn(tdi_fork_server *server, int worker, int socket,
                                   tdi_waiter *waiter)
{
    TDI_TRY(tdi_waiter_poll(waiter, server->socket.fd, POLLOUT));
    tdict_status waited = TDICT_OK;
    bool going = ask(server, worker);
    /* A user may have only so many descriptors on their way, in all its processes together. */
    while (going && tdi_socket_send_fd(server->socket.fd, socket))
        going = errno == ETOOMANYREFS && !(waited = tdi_waiter_backoff(waiter));
    /* If the descriptor was not sent, the server would read the next request in its place, so shut
     * it down. */
    if (!going)
        shutdown(server->socket.fd, SHUT_WR);
    return tdi_waiting_for(waited, "room to send worker %d its socket", worker);
}

void tdi_fork_server_kill(tdi_fork_server *server, int worker)
{
    ask(server, ~worker);
}

void tdi_fork_server_stop(tdi_fork_server *server, double timeout)
{
    if (!server->socket.open)
        return;
    shutdown(server->socket.fd, SHUT_WR);
    /* While its socket is open, the pid is still its own. */
    if (!tdi_hung_up(server->socket.fd))
        kill(server->pid, SIGCONT);
    if (tdi_waiter_poll(&(tdi_waiter){.timeout = timeout + 2 * dying_seconds, .quiet = true},
                        server->socket.fd, 0))
        kill(server->pid, SIGKILL);
    tdi_private_close(&server->socket);
    /* The application may have reaped it already, or may ignore SIGCHLD. */
    tdi_waiter waiter = {.timeout = dying_seconds, .quiet = true};
    while (waitpid(server->pid, NULL, WNOHANG) == 0 && !tdi_waiter_backoff(&waiter))
        continue;
}
