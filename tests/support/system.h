/* Files, descriptors, limits, mounts and children, without the library. */
#ifndef TESTS_SUPPORT_SYSTEM_H
#define TESTS_SUPPORT_SYSTEM_H

#include "support.h"

#include <sys/stat.h>

/* ck_assert() and OK() for hot loops: these record nothing unless they fail. */
#define REQUIRE(condition, ...) ((condition) ? (void)0 : ck_abort_msg(__VA_ARGS__))
#define MUST(call) REQUIRE((call) == TDICT_OK, "%s: %s", #call, tdict_last_error())

#define AUTO_FREE __attribute__((cleanup(free_text_at)))
void free_text_at(char **text);

/* The contents and a NUL, to be freed. `size` may be NULL. */
char *read_file(const char *path, size_t *size);
void write_file(const char *path, const void *data, size_t size);
void write_text(const char *path, const char *text);
struct stat stat_of(const char *path);
bool exists(const char *path);
void remove_tree(const char *path);

/* A checksum of a file, or of the names and contents under a directory. */
uint32_t fingerprint(const char *path);

int count_names(const char *directory);
int count_descriptors(void);
int count_mappings(void);

/* Returns the previous limit. */
uint64_t set_soft_limit(int resource, uint64_t limit);

/* Cover `directory` with an empty tmpfs that only this process and its children see. False if the
 * system does not permit that. 0 bytes is no limit. */
bool mount_private_tmpfs(const char *directory, int64_t bytes);
#define NO_MOUNTS "mounting a private tmpfs is not permitted"

/* Run `step` over and over in a child, and SIGKILL that at a random moment within `microseconds`.
 */
void kill_at_random(void (*step)(void), int microseconds);
void assert_child_killed(pid_t child);

/* Zeros that forked children share. They last until the process ends. */
void *shared_zeros(size_t bytes);

#endif
