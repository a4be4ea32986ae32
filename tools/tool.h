/* The tdict command. It uses nothing but the public API. */
#ifndef TDICT_TOOL_H
#define TDICT_TOOL_H

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tdict/tdict.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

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
    int64_t limit, frames;
    double rtol, atol, delay;
} request;

typedef int command_fn(const request *asked);

command_fn list_entries, show_values, show_stats, diff, verify, convert, list_segments,
    collect_garbage, top;

/* output.c */

extern int failure_status;

__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);
__attribute__((noreturn, format(printf, 2, 3))) void quit(int status, const char *format, ...);
void *reallocate(void *memory, size_t count, size_t size);
char *copy_text(const char *text);

/* Monotonic. */
double seconds(void);

/* Printing to memory. end_text() returns what was printed, to be freed. */
typedef struct text_stream {
    FILE *out;
    char *text;
    size_t length;
} text_stream;

FILE *begin_text(text_stream *self);
char *end_text(text_stream *self);

#define MUST(call) ((call) == TDICT_OK ? (void)0 : quit(failure_status, "%s", tdict_last_error()))

/* Text from a file never reaches the terminal with its control characters. */
typedef enum escaping { AS_TEXT, AS_KEY_PART, AS_JSON_STRING, AS_JSON } escaping;

void print_escaped(FILE *out, const char *text, size_t length, escaping how);
void print_json_string(FILE *out, const char *text, size_t length);

/* Of UTF-8, in which a character is taken to be one column wide. */
bool continues_character(char byte);
int columns_of(const char *text);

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
    bool is_model; /* of a queue's items, so its values mean nothing */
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

bool is_native_file(const char *path);

/* Read-only; NULL unless the path names a replay buffer. */
tdict_replay *open_replay(const char *path);
const char *replay_format_name(const char *path);

/* Read every row. `*bytes` gets the size of those that are whole. */
tdict_status verify_replay(const tdict_replay *replay, int64_t *bytes, int64_t *lost_rows);

/* The requested rows and keys, without incomplete rows, under the key "data". */
tdict_status read_replay(const request *asked, const tdict_replay *replay, bool needs_numbers,
                         tdict **out);

/* objects.c */

/* In the order in which they are shown. */
typedef enum object_kind {
    REPLAY_BUFFER,
    QUEUE,
    BOARD,
    UNREADABLE,
    POOL,
    WORKER,
    DICT,
    OBJECT_KINDS
} object_kind;

/* Counters and seconds only grow, and are shown with their rates. A capacity follows its level. */
typedef enum figure_type { LEVEL, CAPACITY, COUNTER, SECONDS, FLAG } figure_type;

/* Its name is also the one in JSON, and in Python's reprs. */
typedef struct figure {
    const char *name;
    figure_type type;
    double value, rate; /* NaN for a rate that is not known */
} figure;

/* A segment, a native file, a pool or one of its workers, as it was at one moment. */
typedef struct object {
    char *name, *error;
    object_kind kind;
    const char *state;
    uint64_t id; /* tells it from an earlier one of that name */
    int64_t bytes;
    int pid, number; /* of a pool's owner or a worker; of a worker */
    double fill, read_at;
    figure figures[8];
    struct object *workers;
    size_t figure_count, worker_count;
} object;

typedef struct object_list {
    object *objects;
    size_t count;
} object_list;

/* A pattern is a name, with or without "shm:", in which the shell's wildcards work. */
bool is_called(const char *name, const char *pattern);

/* This user's segments and pools that match a pattern, or all if there are no patterns. A pattern
 * may also be the path of a native file. */
object_list find_objects(char *const *patterns, int count);

/* The native file or the segment at `path`, or else the pool that "shm:NAME" names, if any. */
object_list object_at(const char *path);

void find_rates(object_list *now, const object_list *before);
void free_objects(object_list *list);

/* figures.c */

const char *kind_name(object_kind kind);
void print_figures(FILE *out, const object *self);

/* A blank line and a table, if there are objects of that kind. */
void print_table_of(FILE *out, const object_list *list, object_kind kind, bool with_rates,
                    int width);

/* These print members of an object, without the braces. */
void print_json_figures(FILE *out, const object *self, bool with_rates);
void print_json_objects(FILE *out, const object_list *list, bool with_rates);

/* table.c */

/* Text goes to the left, and numbers to the right. A column is of its first cell's type. */
typedef enum cell_type { TEXT, NUMBER, MINOR_NUMBER } cell_type;

typedef struct cell {
    char *text;
    cell_type type;
    bool ends_row;
} cell;

typedef struct table {
    cell *cells;
    size_t count;
} table;

/* The text is escaped. */
__attribute__((format(printf, 3, 4))) void add_cell(table *self, cell_type type, const char *format,
                                                    ...);
void end_row(table *self);

/* Print it, and free it. To fit in `width`, it leaves out columns of numbers, minor ones first. */
void finish_table(FILE *out, table *self, int width);

/* screen.c */

bool has_screen(void);
int screen_width(void);

/* Replace what the terminal shows by as much as fits of these whole lines. */
void draw_screen(const char *lines);

/* 0 if the time runs out first, or the window changes size. */
int await_key(double timeout);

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
