#include "ipc_handle.h"

#include "storage/storage.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_FDS = 8 };

/* The bytes of an IPC handle follow, and then those of its descriptors that are not lost. */
typedef struct request {
    tdict_status (*act)(tdict **held); /* NULL to open an IPC handle */
    size_t size, fd_count;
    bool lost;
} request;

static int line;
static pid_t receiver;

void release_ipc_handle_at(tdict_ipc_handle **handle)
{
    tdict_ipc_handle_release(*handle);
}

tdict_ipc_handle *ipc_handle_of(const tdict *td)
{
    tdict_ipc_handle *handle;
    MUST(tdict_ipc_handle_new(td, &handle));
    return handle;
}

size_t size_of_ipc_handle(const tdict *td)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(td);
    size_t size;
    tdict_ipc_handle_bytes(handle, &size);
    return size;
}

size_t descriptors_for(const tdict *td)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(td);
    size_t count;
    tdict_ipc_handle_fds(handle, &count);
    return count;
}

tdict_status open_ipc_handle(const tdict_ipc_handle *handle, tdict **out)
{
    size_t size, count;
    const void *bytes = tdict_ipc_handle_bytes(handle, &size);
    const int *fds = tdict_ipc_handle_fds(handle, &count);
    return tdict_ipc_handle_open(bytes, size, fds, count, out);
}

tdict *round_trip(const tdict *td)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(td);
    return MADE(open_ipc_handle, handle);
}

static void print_traits(const tdict *td, FILE *out)
{
    tdict_key_list *keys;
    MUST(tdict_keys(td, TDICT_INCLUDE_NESTED, &keys));
    fprintf(out, "kind %d, locked %d, backing %d, flags ", tdict_kind_of(td), tdict_is_locked(td),
            tdict_backing_of(td));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_array leaf;
        AUTO tdict *nested = NULL;
        if (!tdict_peek(td, tdict_key_list_at(keys, i), &leaf))
            fputc(leaf.flags & TDICT_NO_WRITE ? 'r' : 'w', out);
        else if (!tdict_get_dict(td, tdict_key_list_at(keys, i), &nested))
            fprintf(out, "(%d %d)", tdict_kind_of(nested), tdict_is_locked(nested));
    }
    tdict_key_list_release(keys);
}

static char *new_account(const tdict *td)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (td) {
        print_traits(td, out);
        print_contents(td, out);
    }
    fclose(out);
    return text;
}

const char *all_about(const tdict *td)
{
    return keep_text(new_account(td));
}

/* The other side does not stay for an empty answer. */
static void put(const void *data, size_t size)
{
    REQUIRE(!size || send(line, data, size, MSG_NOSIGNAL) == (ssize_t)size,
            "the other side has gone");
}

/* With a NUL after them; NULL if the other side has gone. */
static void *get(size_t size)
{
    void *data = calloc(size + 1, 1);
    if (!size || recv(line, data, size, MSG_WAITALL) == (ssize_t)size)
        return data;
    free(data);
    return NULL;
}

static tdict_status receive_ipc_handle(const request *asked, tdict **held)
{
    AUTO_FREE char *bytes = get(asked->size);
    int fds[MAX_FDS] = {-1};
    size_t sent = asked->lost ? 0 : asked->fd_count;
    for (size_t i = 0; i < sent; i++)
        MUST(tdi_socket_receive_fd(line, &fds[i]));
    (void)let_go(held);
    tdict_status status = tdict_ipc_handle_open(bytes, asked->size, fds, asked->fd_count, held);
    for (size_t i = 0; i < sent; i++)
        close(fds[i]);
    return status;
}

static bool serve(void)
{
    int descriptors = count_descriptors(), mappings = count_mappings();
    tdict *held = NULL;
    for (request *asked; (asked = get(sizeof *asked)); free(asked)) {
        tdict_status status = asked->act ? asked->act(&held) : receive_ipc_handle(asked, &held);
        AUTO_FREE char *answer = status ? strdup(tdict_last_error()) : new_account(held);
        size_t size = strlen(answer);
        put(&size, sizeof size);
        put(answer, size);
    }
    tdict_release(held);
    return count_descriptors() == descriptors && count_mappings() == mappings;
}

static void start_receiver(void)
{
    int ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    receiver = fork();
    ck_assert_int_ge(receiver, 0);
    line = ends[!receiver];
    close(ends[!!receiver]);
    if (!receiver) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        _exit(serve() ? EXIT_SUCCESS : EXIT_FAILURE);
    }
}

static void stop_receiver(void)
{
    close(line);
    assert_child_succeeds(receiver);
}

TCase *add_ipc_handle_case(Suite *suite, const char *name)
{
    TCase *tests = add_kinds_case(suite, name);
    tcase_add_checked_fixture(tests, start_receiver, stop_receiver);
    return tests;
}

static const char *get_answer(void)
{
    AUTO_FREE char *size = get(sizeof(size_t));
    REQUIRE(size, "the receiver has died");
    return keep_text(get(*(size_t *)size));
}

static const char *send_ipc_handle(const tdict_ipc_handle *handle, const int *fds, size_t count)
{
    request asked;
    memset(&asked, 0, sizeof asked);
    const void *bytes = tdict_ipc_handle_bytes(handle, &asked.size);
    asked.fd_count = count;
    asked.lost = count && fds[0] < 0;
    REQUIRE(count <= MAX_FDS, "%zu descriptors", count);
    put(&asked, sizeof asked);
    put(bytes, asked.size);
    for (size_t i = 0; !asked.lost && i < count; i++)
        MUST(tdi_socket_send_fd(line, fds[i]));
    return get_answer();
}

const char *deliver(const tdict *td)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(td);
    size_t count;
    const int *fds = tdict_ipc_handle_fds(handle, &count);
    return send_ipc_handle(handle, fds, count);
}

const char *deliver_with(const tdict_ipc_handle *handle, int only_fd)
{
    return send_ipc_handle(handle, &only_fd, 1);
}

const char *deliver_by_path(const tdict_ipc_handle *handle)
{
    return send_ipc_handle(handle, (int[]){-1}, 0);
}

const char *in_receiver(tdict_status (*act)(tdict **held))
{
    request asked;
    memset(&asked, 0, sizeof asked);
    asked.act = act;
    put(&asked, sizeof asked);
    return get_answer();
}

tdict_status look(tdict **held)
{
    (void)held;
    return TDICT_OK;
}

tdict_status let_go(tdict **held)
{
    tdict_release(*held);
    *held = NULL;
    return TDICT_OK;
}

tdict_status fill_with_7(tdict **held)
{
    return tdict_fill_(*held, TDICT_ROOT, tdict_int(7));
}

static void assert_same_text(const char *found, const char *wanted)
{
    REQUIRE(strcmp(found, wanted) == 0, "found %.1800s\nexpected %.1800s", found, wanted);
}

void assert_arrives(const tdict *td)
{
    assert_same_text(all_about(round_trip(td)), all_about(td));
    assert_same_text(deliver(td), all_about(td));
}

void assert_aliases(tdict *td)
{
    assert_arrives(td);
    tdict *here = round_trip(td);
    const char *before = all_about(td), *filled = in_receiver(fill_with_7);
    REQUIRE(strcmp(filled, before) != 0, "the receiver changed nothing");
    assert_same_text(all_about(td), filled);
    assert_same_text(all_about(here), filled);
    for (int writer = 0; writer < 2; writer++) {
        MUST(tdict_fill_(writer ? td : here, TDICT_ROOT, tdict_int(writer)));
        assert_same_text(all_about(here), all_about(td));
        assert_same_text(in_receiver(look), all_about(td));
    }
}
