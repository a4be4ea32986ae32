#include "system.h"

#include "base/crc32.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

void free_text_at(char **text)
{
    free(*text);
}

struct stat stat_of(const char *path)
{
    struct stat file;
    REQUIRE(lstat(path, &file) == 0, "'%s' is missing", path);
    return file;
}

bool exists(const char *path)
{
    struct stat file;
    return lstat(path, &file) == 0;
}

char *read_file(const char *path, size_t *size)
{
    size_t length = (size_t)stat_of(path).st_size;
    char *data = calloc(length + 1, 1);
    int fd = open(path, O_RDONLY);
    REQUIRE(data && read(fd, data, length) == (ssize_t)length, "cannot read '%s'", path);
    close(fd);
    if (size)
        *size = length;
    return data;
}

/* Without O_TRUNC, after which some file systems write the file to disk on close. */
void write_file(const char *path, const void *data, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT, 0666);
    REQUIRE(write(fd, data, size) == (ssize_t)size && ftruncate(fd, (off_t)size) == 0,
            "cannot write '%s'", path);
    close(fd);
}

void write_text(const char *path, const char *text)
{
    write_file(path, text, strlen(text));
}

static const char *next_name(DIR *listing)
{
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            return entry->d_name;
    closedir(listing);
    return NULL;
}

static DIR *list_names(const char *directory)
{
    DIR *listing = opendir(directory);
    REQUIRE(listing, "cannot list '%s'", directory);
    return listing;
}

uint32_t fingerprint(const char *path)
{
    mode_t mode = stat_of(path).st_mode;
    if (S_ISREG(mode)) {
        size_t size;
        AUTO_FREE char *data = read_file(path, &size);
        return tdi_crc32(mode, data, size);
    }
    if (!S_ISDIR(mode))
        return mode;
    uint32_t sum = mode; /* a sum, since names come in any order */
    DIR *listing = list_names(path);
    for (const char *name; (name = next_name(listing));) {
        char inner[PATH_MAX];
        snprintf(inner, sizeof inner, "%s/%s", path, name);
        sum += tdi_crc32(fingerprint(inner), name, strlen(name));
    }
    return sum;
}

void remove_tree(const char *path)
{
    if (remove(path) == 0 || errno == ENOENT)
        return;
    DIR *listing = list_names(path);
    for (const char *name; (name = next_name(listing));) {
        char inner[PATH_MAX];
        snprintf(inner, sizeof inner, "%s/%s", path, name);
        remove_tree(inner);
    }
    REQUIRE(rmdir(path) == 0, "cannot remove '%s'", path);
}

int count_names(const char *directory)
{
    int count = 0;
    for (DIR *listing = list_names(directory); next_name(listing);)
        count++;
    return count;
}

int count_descriptors(void)
{
    return count_names("/proc/self/fd");
}

/* Only those of files and segments: the allocator's own come and go. */
int count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    ck_assert_ptr_nonnull(maps);
    int count = 0;
    for (char line[PATH_MAX + 128]; fgets(line, sizeof line, maps);)
        count += strchr(line, '/') != NULL;
    fclose(maps);
    return count;
}

uint64_t set_soft_limit(int resource, uint64_t limit)
{
    struct rlimit limits;
    REQUIRE(getrlimit(resource, &limits) == 0, "cannot read limit %d", resource);
    uint64_t previous = limits.rlim_cur;
    limits.rlim_cur = limit;
    REQUIRE(setrlimit(resource, &limits) == 0, "cannot set limit %d", resource);
    return previous;
}

static bool write_setting(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);
    bool written = write(fd, text, strlen(text)) > 0;
    close(fd);
    return written;
}

/* An ordinary user may mount inside a user namespace, and stays the same user there. */
static bool enter_user_namespace(void)
{
    char uids[32], gids[32];
    snprintf(uids, sizeof uids, "%u %u 1", geteuid(), geteuid());
    snprintf(gids, sizeof gids, "%u %u 1", getegid(), getegid());
    return unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_setting("/proc/self/uid_map", uids) &&
           write_setting("/proc/self/setgroups", "deny") &&
           write_setting("/proc/self/gid_map", gids);
}

bool mount_private_tmpfs(const char *directory, int64_t bytes)
{
    char options[32];
    snprintf(options, sizeof options, "size=%" PRId64, bytes);
    /* Without MS_PRIVATE the mount would spread to the rest of the machine. */
    return (unshare(CLONE_NEWNS) == 0 || enter_user_namespace()) &&
           mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", directory, "tmpfs", 0, options) == 0;
}

void assert_child_killed(pid_t child)
{
    int status = 0;
    ck_assert_int_eq(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    ck_assert_msg(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL,
                  "the child ended with status 0x%x", (unsigned)status);
}

void kill_at_random(void (*step)(void), int microseconds)
{
    static unsigned seed = 1;
    int started[2];
    ck_assert_int_eq(pipe(started), 0);
    pid_t child = fork();
    ck_assert_int_ge(child, 0);
    close(started[1]);
    if (!child)
        for (;;)
            step();
    char none;
    ssize_t received = read(started[0], &none, 1);
    usleep((useconds_t)(rand_r(&seed) % microseconds));
    kill(child, SIGKILL);
    assert_child_killed(child);
    ck_assert_int_eq(received, 0);
    close(started[0]);
}

void *shared_zeros(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED, "no shared memory");
    return memory;
}
