/* The commands that print values: show and stats. */
#include "tool.h"

#include <math.h>

/* The fewest digits that give the same number back. */
static void print_real(double value, tdict_dtype dtype, const char *sign)
{
    bool is_double = dtype == TDICT_FLOAT64 || dtype == TDICT_COMPLEX128;
    char text[40];
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (is_double ? strtod(text, NULL) == value : strtof(text, NULL) == (float)value)
            break;
    }
    printf("%s%s", text[0] == '-' ? "" : sign, text);
}

static void print_element(const block *from, const double *values, int64_t i)
{
    tdict_dtype dtype = from->leaf.dtype;
    if (!values) {
        printf("0x%02x", (unsigned char)from->raw[i]);
    } else if (dtype == TDICT_BOOL) {
        printf("%s", values[i] ? "true" : "false");
    } else if (dtype == TDICT_INT64) {
        printf("%" PRId64, ((const int64_t *)from->raw)[i]);
    } else if (dtype == TDICT_UINT64) {
        printf("%" PRIu64, ((const uint64_t *)from->raw)[i]);
    } else if (dtype < TDICT_FLOAT16) {
        printf("%.0f", values[i]);
    } else if (is_complex(dtype)) {
        print_real(values[2 * i], dtype, "");
        print_real(values[2 * i + 1], dtype, "+");
        putchar('j');
    } else {
        print_real(values[i], dtype, "");
    }
}

/* A line for each run along the last dim, led by where it is. */
static void begin_line(const entry *leaf, int64_t position)
{
    int rank = leaf->info.rank;
    int64_t coords[TDICT_MAX_RANK];
    for (int d = rank - 1; d >= 0; position /= leaf->info.shape[d--])
        coords[d] = position % leaf->info.shape[d];
    printf("\n ");
    if (rank > 1) {
        putchar(' ');
        print_shape(stdout, rank - 1, coords);
    }
}

static void print_leaf(const entry *leaf, int64_t limit)
{
    int64_t total = element_count(leaf), shown = limit ? MIN(total, limit) : total;
    int64_t line = leaf->info.rank ? leaf->info.shape[leaf->info.rank - 1] : 1;
    printf("%s ", tdict_dtype_name(leaf->info.dtype));
    print_shape(stdout, leaf->info.rank, leaf->info.shape);
    block at = first_block(leaf);
    while (at.first + at.count < shown && next_block(&at)) {
        const double *values = block_values(&at);
        for (int64_t i = 0; i < MIN(at.count, shown - at.first); i++) {
            if ((at.first + i) % line == 0)
                begin_line(leaf, at.first + i);
            putchar(' ');
            print_element(&at, values, i);
        }
    }
    if (shown < total)
        printf("\n  ... and %" PRId64 " more; --rows picks others, and --limit 0 shows all",
               total - shown);
    free_block(&at);
}

int show_values(const request *asked)
{
    source from;
    if (!open_source(asked, asked->paths[0], 0, true, &from))
        quit(failure_status, "%s", tdict_last_error());
    for (const entry *it = from.entries; it != from.entries + from.count; it++) {
        char *json;
        if (it->info.kind == TDICT_NESTED)
            continue;
        printf("%s: ", it->path);
        if (it->info.kind == TDICT_LEAF) {
            print_leaf(it, asked->limit);
        } else {
            MUST(tdict_get_json(it->td, own_key(it), &json));
            print_escaped(stdout, json, strlen(json), AS_JSON);
            tdict_string_free(json);
        }
        putchar('\n');
    }
    close_source(&from);
    return EXIT_SUCCESS;
}

/* Of the finite values; of complex numbers, their magnitudes. */
typedef struct summary {
    int64_t finite, nans, infinities, zeros;
    double min, max;
    long double mean, squares; /* of the distances from the mean */
} summary;

/* Each block is summed around its own first value, and then merged, which loses no precision to a
 * large mean. */
static void add_block(summary *all, const double *values, int64_t count, bool paired)
{
    int64_t finite = 0;
    long double sum = 0, squares = 0, origin = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = paired ? hypot(values[2 * i], values[2 * i + 1]) : values[i];
        all->nans += isnan(value) != 0;
        all->infinities += isinf(value) != 0;
        all->zeros += value == 0;
        if (!isfinite(value))
            continue;
        origin = finite++ ? origin : value;
        all->min = value < all->min ? value : all->min;
        all->max = value > all->max ? value : all->max;
        sum += value - origin;
        squares += (value - origin) * (value - origin);
    }
    if (!finite)
        return;
    long double shift = origin + sum / finite - all->mean, before = all->finite;
    all->finite += finite;
    all->mean += shift * finite / all->finite;
    all->squares += squares - sum * sum / finite + shift * shift * before * finite / all->finite;
}

static void print_summary(const entry *leaf)
{
    summary all = {.min = INFINITY, .max = -INFINITY};
    block at = first_block(leaf);
    const double *values = &all.min;
    while (next_block(&at) && (values = block_values(&at)))
        add_block(&all, values, at.count, is_complex(leaf->info.dtype));
    free_block(&at);
    printf("%-10s %11" PRId64, tdict_dtype_name(leaf->info.dtype), element_count(leaf));
    if (all.finite)
        printf(" %12.6g %12.6g %12.6Lg %12.6Lg", all.min, all.max, all.mean,
               sqrtl(fmaxl(all.squares, 0) / all.finite));
    else
        printf(" %12s %12s %12s %12s", "-", "-", "-", "-");
    if (values)
        printf(" %10" PRId64 " %6" PRId64 " %6" PRId64, all.zeros, all.nans, all.infinities);
    else
        printf(" %10s %6s %6s", "-", "-", "-");
    printf("  %s\n", leaf->path);
}

int show_stats(const request *asked)
{
    source from;
    if (!open_source(asked, asked->paths[0], 0, true, &from))
        quit(failure_status, "%s", tdict_last_error());
    printf("%-10s %11s %12s %12s %12s %12s %10s %6s %6s  %s\n", "dtype", "count", "min", "max",
           "mean", "std", "zeros", "nan", "inf", "key");
    for (const entry *it = from.entries; it != from.entries + from.count; it++)
        if (it->info.kind == TDICT_LEAF)
            print_summary(it);
    close_source(&from);
    return EXIT_SUCCESS;
}
