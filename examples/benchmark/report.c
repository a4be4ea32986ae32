/* Results on standard output, and progress on standard error if that is a terminal. */
#include "tdbench.h"

#include <inttypes.h>
#include <unistd.h>

#define TABLE_ROW "%-22s %-7s %10s %10s %9s  %s\n"

static cell as_number(double value, int decimals, const char *suffix, const char *if_absent)
{
    cell shown;
    if (value > 0)
        snprintf(shown.text, sizeof shown.text, "%.*f%s", decimals, value, suffix);
    else
        snprintf(shown.text, sizeof shown.text, "%s", if_absent);
    return shown;
}

void report_begin(report_format format, const settings *with)
{
    if (format == AS_JSON) {
        printf("[\n");
    } else if (format == AS_CSV) {
        printf("case,backend,median_ns,floor_ns,verified,samples,rows,leaves,threads,isa,"
               "huge_page_kib,workers\n");
    } else {
        printf("libtdict %s, %s kernels, %d thread%s%s\n", tdict_version(), tdict_isa(),
               tdict_threads(), tdict_threads() == 1 ? "" : "s",
               with->quick && !with->input ? ", reduced sizes" : "");
        if (with->input)
            printf("every case runs on %s (rows: %" PRId64 ")\n", with->input_path,
                   tdict_batch_size(with->input).dims[0]);
        printf("\n" TABLE_ROW, "case", "backend", "median", "floor", "vs floor", "verified");
    }
}

void report_outcome(report_format format, const outcome *result, bool last)
{
    const char *name = result->of->name, *verified = result->verified ? "true" : "false";
    double floor = result->floor_ns;
    char memory[64] = "";
    if (result->bytes_per_step > 0)
        snprintf(memory, sizeof memory, ", \"bytes_per_step\": %.1f", result->bytes_per_step);
    if (format == AS_JSON)
        printf("  {\"case\": \"%s\", \"backend\": \"%s\", \"median_ns\": %.1f, \"floor_ns\": %s, "
               "\"verified\": %s, \"samples\": %d, \"rows\": %" PRId64 ", \"leaves\": %zu, "
               "\"threads\": %d, \"isa\": \"%s\", \"huge_page_kib\": %ld, \"workers\": %d%s}%s\n",
               name, result->backend, result->median_ns, as_number(floor, 1, "", "null").text,
               verified, result->samples, result->rows, result->leaves, tdict_threads(),
               tdict_isa(), result->huge_page_kib, result->workers, memory, last ? "" : ",");
    else if (format == AS_CSV)
        printf("%s,%s,%.1f,%s,%s,%d,%" PRId64 ",%zu,%d,%s,%ld,%d\n", name, result->backend,
               result->median_ns, as_number(floor, 1, "", "").text, verified, result->samples,
               result->rows, result->leaves, tdict_threads(), tdict_isa(), result->huge_page_kib,
               result->workers);
    else
        printf(TABLE_ROW, name, result->backend, as_duration(result->median_ns).text,
               as_duration(floor).text,
               as_number(floor > 0 ? result->median_ns / floor : 0, 2, "x", "-").text,
               result->verified ? "yes" : "FAILED");
    fflush(stdout);
}

void report_end(report_format format)
{
    if (format == AS_JSON)
        printf("]\n");
}

void show_progress(size_t done, size_t total, const char *name, const char *backend)
{
    fflush(stdout);
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "\r\033[K[%zu/%zu] %s on %s ...", done + 1, total, name, backend);
}

void clear_progress(void)
{
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "\r\033[K");
}
