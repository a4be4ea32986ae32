/* From samples to a figure for a table. */
#ifndef FIGURES_H
#define FIGURES_H

#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline int by_value(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static inline double median(double *samples, int count)
{
    qsort(samples, (size_t)count, sizeof *samples, by_value);
    return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}

typedef struct cell {
    char text[32];
} cell;

static inline cell as_duration(double ns)
{
    static const char *const units[] = {"ns", "us", "ms", "s "};
    size_t unit = 0;
    for (; ns >= 999.5 && unit + 1 < COUNT(units); unit++)
        ns /= 1000;
    cell shown = {"-"};
    if (ns > 0)
        snprintf(shown.text, sizeof shown.text, "%.*f %s", (ns < 99.95) + (ns < 9.995), ns,
                 units[unit]);
    return shown;
}

#endif
