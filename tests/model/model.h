/* A naive dict. Each entry is a table with one cell for each element, so a view is only another
 * table of the same cells. Nothing here calls the library. */
#ifndef TESTS_MODEL_MODEL_H
#define TESTS_MODEL_MODEL_H

#include <tdict/tdict.h>

enum { MAX_ENTRIES = 96, DTYPE_COUNT = 9 };

/* Zeroed memory and formatted text that last until forget_everything(). */
void *allocate(int64_t count, size_t size);
__attribute__((format(printf, 1, 2))) char *format(const char *pattern, ...);
void forget_everything(void);

#define NEW(type, count) ((type *)allocate(count, sizeof(type)))

typedef struct shape {
    int rank;
    int64_t dims[TDICT_MAX_RANK];
} shape;

int64_t numel(shape of);
shape head(shape of, int rank);
shape tail(shape of, int skipped);
shape concat(shape first, shape second);
shape with_dim(shape of, int dim, int64_t length);
shape without_dim(shape of, int dim);
bool same_shape(shape a, shape b);
bool broadcasts(shape from, shape to);
const char *show(shape of);

/* Between row-major positions and coordinates. Dims of length 1 ignore their coordinate. */
shape coordinates(shape of, int64_t position);
int64_t position_at(shape of, shape at);
int64_t broadcast_position(shape from, shape to, int64_t position);

/* In order of promotion. Values are multiples of 0.5 below 256, which each float holds exactly. */
extern const tdict_dtype dtypes[DTYPE_COUNT];
double convert(double value, tdict_dtype dtype);

/* A non-tensor value is a JSON integer. A nested dict's cells only mark where it exists. */
typedef struct cell {
    double value;
    tdict_dtype dtype;
    tdict_backing backing;
    bool read_only;
    int64_t leaf_size; /* the cells that were made together with it */
    struct cell *moved_to;
    struct cell *part_moved_to; /* in this step, and only for the views of that part */
    int64_t mark;               /* for whoever looks for repeats */
} cell;

typedef struct entry {
    const char *path; /* parts joined by '/' */
    tdict_entry_kind kind;
    tdict_dtype dtype; /* promoted over the cells */
    shape shape;
    cell **cells; /* NULL where a member of a stack lacks the key */
    /* Of the entry that this is a view of, which matter even if no such cell is left in sight. */
    bool had_holes, had_other_dtypes, had_read_only;
    unsigned had_backings;
} entry;

typedef struct dict {
    shape batch;
    bool vague; /* its keys or dtypes hang on members that have no elements */
    int count;
    entry entries[MAX_ENTRIES];
} dict;

/* New zeros. */
entry new_entry(const char *path, tdict_entry_kind kind, tdict_dtype dtype, shape of);
entry copy_entry(const entry *from, tdict_backing backing, bool promoted);
bool has_holes(const entry *of);
bool has_repeats(const dict *of);

/* Every member of every stack has the same keys. */
bool is_regular(const dict *of);

bool is_under(const char *path, const char *ancestor);
const char *parent_path(const char *path); /* NULL at the top */

dict *new_dict(shape batch);
dict *same_cells(const dict *of);
entry *find(const dict *in, const char *path);
void erase(dict *in, const char *path);

/* The batch size of the dict that holds `path`, or would once it was made. */
shape holder_batch(const dict *in, const char *path);

/* Replace or add one entry, making the nested dicts on its way. */
void put(dict *in, entry added);
void put_dict(dict *in, const char *path, const dict *nested);
dict *nested_dict(const dict *in, const char *path);

/* A batch size, and for each of its elements a position in another batch. */
typedef struct selection {
    shape batch;
    int64_t *from;
} selection;

selection new_selection(shape batch);
selection in_order(shape batch);
selection narrowed(shape batch, int dim, int64_t start, int64_t length);
dict *select_from(const dict *of, selection chosen);

/* NULL if kinds or shapes clash. */
dict *cat_dicts(dict *const *parts, int count, int dim);
dict *stack_dicts(dict *const *parts, int count, int dim);

#endif
