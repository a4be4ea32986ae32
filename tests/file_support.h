/* What the tests of segments, files and directories share. */
#ifndef TESTS_FILE_SUPPORT_H
#define TESTS_FILE_SUPPORT_H

#include "support.h"

#include <stdio.h>
#include <sys/stat.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* ck_assert() and OK() for hot loops: these record nothing unless they fail. */
#define REQUIRE(condition, ...) ((condition) ? (void)0 : ck_abort_msg(__VA_ARGS__))
#define MUST(call) REQUIRE((call) == TDICT_OK, "%s: %s", #call, tdict_last_error())

#define AUTO_FREE __attribute__((cleanup(free_text_at)))
void free_text_at(char **text);

#define OBS TDICT_KEY("obs")
#define REWARD TDICT_KEY("next", "reward")
#define TASK TDICT_KEY("task")

enum { ACCESS_MODES = TDICT_READ_WRITE + 1, DESCRIPTOR_LIMIT = 64, MANY_LEAVES = 100000 };

/* Batch size [4]. OBS is float32 [4, 2] and REWARD int64 [4], both counting up from `first`, and
 * TASK is the string "reach". */
tdict *new_sample(double first);
bool is_sample(const tdict *td, double first);

/* Batch size [2], and one float32 leaf of zeros, OBS, of `bytes` in all. */
tdict *new_bulk(int64_t bytes);

/* Every dtype, dim names, nested dicts, a stack of unlike members, both kinds of non-tensor entry
 * and odd keys. tests/data/native-v1.tdict holds this dict, so it must not change. */
tdict *new_menagerie(void);

tdict *new_many_leaves(int count);
void assert_many_leaves(const tdict *td, int count);

/* Batch sizes, dim names, keys in order, dtypes, shapes and values, at every depth. */
void print_contents(const tdict *td, FILE *out);
void assert_same_contents(const tdict *td, const tdict *expected);
void assert_same_entries(const tdict *td, const tdict *expected); /* in any order */
uint32_t array_crc32(const tdict_array *row_major);
uint32_t leaf_crc32(const tdict *td, tdict_key key);

/* `td` shows the same storage as `owner`, a new_sample(1): check who sees whose writes. */
void assert_access(tdict *td, tdict *owner, tdict_access access);

tdict *open_as(const char *path, tdict_access access);
tdict_status save_as(const tdict *td, const char *path, tdict_format format);
bool holds_sample(const char *path, double first);

/* Every format, and the archives once more with deflated members. */
typedef struct encoding {
    const char *name; /* of a file, with the ending that selects the format */
    tdict_format format;
    uint32_t flags;
    bool maps, writes_through;
} encoding;
enum { ENCODINGS = 10 };
extern const encoding encodings[ENCODINGS];

/* Why this build cannot read or write it; NULL if it can. */
const char *lack_of(const encoding *way);

/* A loop test that goes `times` through the encodings, and how it picks one or is skipped. */
#define add_encoding_test(tests, test, times) tcase_add_loop_test(tests, test, 0, (times)*ENCODINGS)
#define CHOOSE(way, position)                                                                      \
    do {                                                                                           \
        (way) = &encodings[(position) % ENCODINGS];                                                \
        if (lack_of(way))                                                                          \
            SKIP(lack_of(way));                                                                    \
    } while (0)

tdict_status save_in(const encoding *way, const tdict *td, const char *path);

/* new_sample(), less REWARD for a format that holds one leaf. */
tdict *new_sample_for(const encoding *way, double first);
void save_sample_in(const encoding *way, double first, const char *path);
bool holds_sample_in(const encoding *way, const char *path, double first);

/* Batch size [rows], and one uint8 leaf, OBS, of random bytes. */
tdict *new_noise(int64_t rows, int64_t row_bytes);

/* Opening fails in every access mode with `words` in the message, and changes nothing on disk. */
void assert_refused(const char *path, tdict_status status, const char *words);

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

#endif
