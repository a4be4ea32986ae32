/* The tdict command. It uses nothing but the public API. */
#ifndef TDICT_TOOL_H
#define TDICT_TOOL_H

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tdict/tdict.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { EXIT_USAGE = 2, EXIT_DIFFERENT = 1, EXIT_TROUBLE_IN_DIFF = 2 };

/* main.c */

typedef struct request {
    char **paths;
    int path_count;
    tdict_key *keys;
    size_t key_count;
    bool has_rows, one_row;
    int64_t first_row, end_row;
    int batch_dims; /* -1 for the file's own */
    tdict_format format;
    bool json, checksum, skip_pickles, deflate, ragged, drop_metadata, no_clobber, quiet;
    int64_t limit;
    double rtol, atol;
} request;

typedef int command_fn(const request *asked);

command_fn list_entries, show_values, show_stats, diff, verify, convert, list_segments,
    collect_garbage;

/* output.c */

extern int failure_status;

__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);
__attribute__((noreturn, format(printf, 2, 3))) void quit(int status, const char *format, ...);
void *reallocate(void *memory, size_t count, size_t size);

#define MUST(call) ((call) == TDICT_OK ? (void)0 : quit(failure_status, "%s", tdict_last_error()))

/* Text from a file never reaches the terminal with its control characters. */
typedef enum escaping { AS_TEXT, AS_KEY_PART, AS_JSON_STRING, AS_JSON } escaping;

void print_escaped(FILE *out, const char *text, size_t length, escaping how);

/* Stored JSON may have NaN and Infinity, as Python's does. Here they become strings. */
void print_strict_json(FILE *out, const char *json);

/* The parts joined by slashes, to be freed. */
char *format_key(tdict_key key);

/* Returns the columns that it takes. */
int print_shape(FILE *out, int rank, const int64_t *dims);

/* The reverse of format_key(). It takes `text` over, and changes it. */
tdict_key parse_key(char *text);

typedef struct size_text {
    char text[24];
} size_text;

size_text as_size(int64_t bytes);

/* source.c */

/* Data that cannot be mapped is kept in RAM up to this size, and beyond it in a temporary file. */
enum { MAX_MEMORY = 64 << 20 };

/* The NAME of "shm:NAME"; NULL for any other path. */
const char *segment_in(const char *path);

/* A dict, a leaf or a non-tensor entry. A lazy stack's members have the keys "0", "1", ... */
typedef struct entry {
    tdict_key key;
    char *path; /* as format_key() spells it */
    tdict_entry_info info;
    tdict *td; /* the dict itself, or else the dense one that has the entry */
    int64_t bytes;
} entry;

typedef struct source {
    const char *path, *format_name;
    tdict_format format;
    char *metadata;
    tdict *td;
    entry *entries; /* the root first, and each dict before what is in it */
    size_t count, leaves, pickles_met, pickles_named;
    int64_t bytes;
    bool is_buffer, needs_addresses;
    int64_t lost_rows; /* of a buffer that was opened whole */
} source;

/* A file, or "shm:NAME". False, with the last error, if it cannot be opened. `by_member` lets a key
 * name a member of a lazy stack, by leaving the other entries out of the list. */
bool open_source(const request *asked, const char *path, unsigned flags, bool by_member,
                 source *out);
void close_source(source *self);

/* The last part of the entry's key. */
tdict_key own_key(const entry *it);
int64_t element_count(const entry *it);

/* replay.c */

/* Read-only; NULL unless the path names a replay buffer. */
tdict_replay *open_replay(const char *path);

/* The requested rows and keys, without incomplete rows, under the key "data". */
tdict_status read_replay(const request *asked, const tdict_replay *replay, bool needs_numbers,
                         tdict **out);

/* values.c */

enum { BLOCK_ELEMENTS = 1 << 15 };

/* Some of a leaf's elements, in row-major order. */
typedef struct block {
    tdict_array leaf;
    bool row_major;
    int64_t first, count;
    const char *raw; /* aligned */
    char *gathered;
    tdict *wide;
} block;

block first_block(const entry *leaf);
bool next_block(block *self);
void free_block(block *self);

/* A double for each element, or two if they are complex. NULL for float8 and float4.
 */
const double *block_values(block *self);
bool is_complex(tdict_dtype dtype);

#endif
