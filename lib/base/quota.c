#include "base/quota.h"

#include "base/compiler.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <tdict/runtime.h>

#define UNKNOWN INT64_MAX

enum { TEXT_BYTES = 8192 };

static bool read_text(const char *directory, const char *name, char text[TEXT_BYTES])
{
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    TDI_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, text, TEXT_BYTES - 1);
    text[TDI_MAX(size, 0)] = '\0';
    return size > 0;
}

/* The number after `label` in a file. "max", -1 and anything missing give `otherwise`. */
static int64_t read_number(const char *directory, const char *name, const char *label,
                           int64_t otherwise)
{
    char text[TEXT_BYTES], *end;
    const char *at = read_text(directory, name, text) ? strstr(text, label) : NULL;
    if (!at)
        return otherwise;
    at += strlen(label);
    int64_t number = strtoll(at, &end, 10);
    return end == at || number < 0 ? otherwise : number;
}

/* The path of this process's group: in the v1 hierarchy of `controller`, or in v2 for "". */
static const char *find_group(char *membership, const char *controller)
{
    char wanted[32], listed[256], *rest = NULL;
    snprintf(wanted, sizeof wanted, ",%s,", controller);
    for (char *line = strtok_r(membership, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *list = strchr(line, ':'), *path = list ? strchr(list + 1, ':') : NULL;
        if (!path)
            continue;
        snprintf(listed, sizeof listed, ",%.*s,", (int)(path - list - 1), list + 1);
        if (strstr(listed, wanted))
            return path + 1;
    }
    return NULL;
}

/* The tightest limit of the group and its ancestors. In a container only the top one may exist. */
static int64_t tightest(const char *root, const char *controller, int64_t (*limit)(const char *))
{
    char membership[TEXT_BYTES], directory[PATH_MAX];
    const char *group = NULL;
    if (read_text(root, "proc/self/cgroup", membership))
        group = find_group(membership, controller);
    if (!group)
        return UNKNOWN;
    snprintf(directory, sizeof directory, "%s/sys/fs/cgroup/%s", root, controller);
    size_t top = strlen(directory);
    snprintf(directory + top, sizeof directory - top, "%s", group);
    for (int64_t least = UNKNOWN;;) {
        int64_t here = limit(directory);
        least = TDI_MIN(least, here);
        char *slash = strrchr(directory + top, '/');
        if (!slash)
            return least;
        *slash = '\0';
    }
}

static int64_t whole_cpus(int64_t quota, int64_t period)
{
    return quota == UNKNOWN || period <= 0 ? UNKNOWN : TDI_MAX(quota / period, 1);
}

static int64_t cpus_v1(const char *group)
{
    return whole_cpus(read_number(group, "cpu.cfs_quota_us", "", UNKNOWN),
                      read_number(group, "cpu.cfs_period_us", "", 0));
}

static int64_t cpus_v2(const char *group)
{
    return whole_cpus(read_number(group, "cpu.max", "", UNKNOWN),
                      read_number(group, "cpu.max", " ", 0));
}

int tdi_cgroup_cpus(const char *root)
{
    int64_t v1 = tightest(root, "cpu", cpus_v1), v2 = tightest(root, "", cpus_v2);
    int64_t least = TDI_MIN(v1, v2);
    return (int)TDI_MIN(least, INT32_MAX);
}

static int64_t left_of(int64_t limit, int64_t used)
{
    return limit == UNKNOWN ? UNKNOWN : TDI_MAX(limit - used, 0);
}

/* The page cache gives way under pressure, so only anonymous and shared memory count as used. */
static int64_t room_under(const char *group, const char *limit_file, const char *anonymous,
                          const char *shared)
{
    int64_t limit = read_number(group, limit_file, "", UNKNOWN);
    if (limit >= UNKNOWN / 2)
        return UNKNOWN;
    int64_t used = read_number(group, "memory.stat", anonymous, 0) +
                   read_number(group, "memory.stat", shared, 0);
    return left_of(limit, used);
}

static int64_t room_v1(const char *group)
{
    return room_under(group, "memory.limit_in_bytes", "total_rss ", "total_shmem ");
}

static int64_t room_v2(const char *group)
{
    return room_under(group, "memory.max", "anon ", "\nshmem ");
}

/* v1 limits the sum of memory and swap. At a swappiness of 0, a full group is killed instead. */
static int64_t room_with_swap_v1(const char *group)
{
    if (read_number(group, "memory.swappiness", "", 1) == 0)
        return room_v1(group);
    int64_t room = room_under(group, "memory.memsw.limit_in_bytes", "total_rss ", "total_shmem ");
    return left_of(room, read_number(group, "memory.stat", "total_swap ", 0));
}

static int64_t swap_room_v2(const char *group)
{
    return left_of(read_number(group, "memory.swap.max", "", UNKNOWN),
                   read_number(group, "memory.swap.current", "", 0));
}

int64_t tdi_memory_room(const char *root)
{
    int64_t available = read_number(root, "proc/meminfo", "MemAvailable:", UNKNOWN);
    int64_t v1 = tightest(root, "memory", room_v1), v2 = tightest(root, "", room_v2);
    int64_t room = TDI_MIN(v1, v2);
    if (available != UNKNOWN)
        room = TDI_MIN(room, available * 1024);
    int64_t swap = read_number(root, "proc/meminfo", "SwapFree:", 0) * 1024;
    if (room == UNKNOWN || !swap)
        return room;
    /* In v2 the system's swappiness is every group's. */
    bool never_swaps = v2 != UNKNOWN && !read_number(root, "proc/sys/vm/swappiness", "", 1);
    int64_t swap_v2 = never_swaps ? 0 : tightest(root, "", swap_room_v2);
    int64_t both_v1 = tightest(root, "memory", room_with_swap_v1);
    return TDI_MIN(room + TDI_MIN(swap, swap_v2), both_v1);
}

static int64_t limit_v1(const char *group)
{
    return read_number(group, "memory.limit_in_bytes", "", UNKNOWN);
}

static int64_t limit_v2(const char *group)
{
    return read_number(group, "memory.max", "", UNKNOWN);
}

int64_t tdi_memory_total(const char *root)
{
    int64_t physical = (int64_t)sysconf(_SC_PHYS_PAGES) * getpagesize();
    int64_t v1 = tightest(root, "memory", limit_v1), v2 = tightest(root, "", limit_v2);
    return TDI_MIN(physical, TDI_MIN(v1, v2));
}

int64_t tdi_max_mappings(void)
{
    return read_number("/proc/sys/vm", "max_map_count", "", 0);
}

int tdict_cpu_quota(void)
{
    return tdi_cgroup_cpus("");
}

int64_t tdi_runnable_threads(const char *root)
{
    char text[TEXT_BYTES];
    char *slash = read_text(root, "proc/loadavg", text) ? strchr(text, '/') : NULL;
    const char *space = slash ? memrchr(text, ' ', (size_t)(slash - text)) : NULL;
    return space ? strtoll(space, NULL, 10) : 0;
}
