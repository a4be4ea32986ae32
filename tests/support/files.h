/* Saving and opening in every format and mode, with all else that tests of files need. */
#ifndef TESTS_SUPPORT_FILES_H
#define TESTS_SUPPORT_FILES_H

#include "contents.h"
#include "samples.h"
#include "system.h"

enum { ACCESS_MODES = TDICT_READ_WRITE + 1, DESCRIPTOR_LIMIT = 64, MANY_LEAVES = 100000 };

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

/* Opening fails in every access mode with `words` in the message, and changes nothing on disk. */
void assert_refused(const char *path, tdict_status status, const char *words);

#endif
