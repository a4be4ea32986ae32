/* The diff command: compare two dicts entry by entry. */
#include "tool.h"

#include <math.h>

typedef struct comparison {
    const request *asked;
    bool differs;
} comparison;

/* Begin a line about `it`. Returns false with --quiet, when the caller prints nothing either. */
static bool report(comparison *self, const entry *it)
{
    self->differs = true;
    if (!self->asked->quiet)
        printf("%s: ", it->key.count ? it->path : "(root)");
    return !self->asked->quiet;
}

static const char *type_of(const entry *it)
{
    if (it->info.kind == TDICT_NESTED)
        return tdict_stack_dim(it->td) < 0 ? "dict" : "lazy stack";
    return it->info.kind == TDICT_LEAF ? tdict_dtype_name(it->info.dtype) : "non-tensor";
}

static bool same_type(const entry *a, const entry *b)
{
    return strcmp(type_of(a), type_of(b)) == 0 &&
           (a->info.kind == TDICT_NON_TENSOR ||
            (a->info.rank == b->info.rank &&
             memcmp(a->info.shape, b->info.shape, (size_t)a->info.rank * sizeof(int64_t)) == 0));
}

static bool same_layout(const entry *a, const entry *b)
{
    bool same = tdict_stack_dim(a->td) == tdict_stack_dim(b->td);
    for (int d = 0; d < a->info.rank; d++) {
        const char *left = tdict_dim_name(a->td, d), *right = tdict_dim_name(b->td, d);
        same &= left && right ? strcmp(left, right) == 0 : left == right;
    }
    return same;
}

/* Doubles would round these before they are subtracted. */
static double between_integers(tdict_dtype dtype, const char *left, const char *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    bool ascending = dtype == TDICT_INT64 ? (int64_t)a < (int64_t)b : a < b;
    return (double)(ascending ? b - a : a - b);
}

/* How far apart two elements with different bytes are; negative if that is close enough. NaN is the
 * same as NaN. */
static double distance(const request *asked, tdict_dtype dtype, const double *a, const double *b,
                       const char *raw_a, const char *raw_b)
{
    double parts[2] = {0}, size = is_complex(dtype) ? hypot(b[0], b[1]) : fabs(b[0]);
    for (int i = 0; i <= is_complex(dtype); i++)
        parts[i] = a[i] == b[i] || (isnan(a[i]) && isnan(b[i])) ? 0 : a[i] - b[i];
    double apart = hypot(parts[0], parts[1]);
    if (dtype == TDICT_INT64 || dtype == TDICT_UINT64)
        apart = between_integers(dtype, raw_a, raw_b);
    return apart == 0 || (isfinite(apart) && apart <= asked->atol + asked->rtol * size) ? -1
                                                                                        : apart;
}

static void compare_leaves(comparison *self, const entry *a, const entry *b)
{
    tdict_dtype dtype = a->info.dtype;
    size_t size = tdict_dtype_size(dtype), width = is_complex(dtype) ? 2 : 1;
    int64_t count = 0, first = 0;
    double farthest = 0;
    block left = first_block(a), right = first_block(b);
    while (next_block(&left) && next_block(&right)) {
        if (memcmp(left.raw, right.raw, (size_t)left.count * size) == 0)
            continue;
        const double *x = block_values(&left), *y = block_values(&right);
        for (size_t i = 0; i < (size_t)left.count; i++) {
            const char *p = left.raw + i * size, *q = right.raw + i * size;
            if (memcmp(p, q, size) == 0)
                continue;
            double apart =
                x ? distance(self->asked, dtype, x + i * width, y + i * width, p, q) : NAN;
            if (apart < 0)
                continue;
            first = count++ ? first : left.first + (int64_t)i;
            farthest = fmax(farthest, apart);
        }
    }
    free_block(&left);
    free_block(&right);
    if (!count || !report(self, a))
        return;
    int64_t coords[TDICT_MAX_RANK];
    for (int d = a->info.rank - 1; d >= 0; first /= a->info.shape[d--])
        coords[d] = first % a->info.shape[d];
    printf("%" PRId64 " of %" PRId64 " values differ, the first at ", count, element_count(a));
    print_shape(stdout, a->info.rank, coords);
    printf(farthest ? ", by up to %g\n" : "\n", farthest);
}

static bool same_values(const entry *a, const entry *b)
{
    tdict *left, *right;
    tdict_key key = own_key(a);
    bool equal;
    MUST(tdict_select(a->td, &key, 1, 0, &left));
    MUST(tdict_select(b->td, &key, 1, 0, &right));
    MUST(tdict_equal(left, right, &equal));
    tdict_release(left);
    tdict_release(right);
    return equal;
}

static void compare(comparison *self, const entry *a, const entry *b)
{
    if (!same_type(a, b)) {
        if (!report(self, a))
            return;
        printf("%s ", type_of(a));
        print_shape(stdout, a->info.rank, a->info.shape);
        printf(" against %s ", type_of(b));
        print_shape(stdout, b->info.rank, b->info.shape);
        putchar('\n');
    } else if (a->info.kind == TDICT_LEAF) {
        compare_leaves(self, a, b);
    } else if (a->info.kind == TDICT_NESTED) {
        if (!same_layout(a, b) && report(self, a))
            puts("the dim names or stack dims differ");
    } else if (!same_values(a, b) && report(self, a)) {
        puts("the values differ");
    }
}

/* The root and a key of one empty part have the same path. */
static int by_path(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    int order = strcmp(a->path, b->path);
    return order ? order : (int)a->key.count - (int)b->key.count;
}

int diff(const request *asked)
{
    source sides[2];
    for (int i = 0; i < 2; i++) {
        if (!open_source(asked, asked->paths[i], 0, true, &sides[i]))
            quit(failure_status, "%s", tdict_last_error());
        qsort(sides[i].entries, sides[i].count, sizeof(entry), by_path);
    }
    comparison self = {asked, false};
    const entry *a = sides[0].entries, *a_end = a + sides[0].count;
    const entry *b = sides[1].entries, *b_end = b + sides[1].count;
    while ((a != a_end || b != b_end) && !(self.differs && asked->quiet)) {
        int order = a == a_end ? 1 : b == b_end ? -1 : by_path(a, b);
        if (!order)
            compare(&self, a, b);
        else if (report(&self, order < 0 ? a : b))
            printf("only in the %s\n", order < 0 ? "first" : "second");
        a += order <= 0;
        b += order >= 0;
    }
    close_source(&sides[0]);
    close_source(&sides[1]);
    return self.differs ? EXIT_DIFFERENT : EXIT_SUCCESS;
}
