/* tdbench's options, and the loop over the chosen cases. */
#include "tdbench.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2, MAX_CASES = 64, MAX_SCALE = 10000 };

static const char usage[] =
    "usage: tdbench [OPTION]...\n"
    "Time libtdict beside plain C loops (the floor), and check every result.\n"
    "\n"
    "  --list          list the cases and exit\n"
    "  --case NAME     run this case; repeatable (default: all)\n"
    "  --backend NAME  shm, memmap, heap or all; repeatable (default: shm and memmap)\n"
    "  --threads N     the most threads that one copy may use\n"
    "  --workers N     the workers in the round_trip, pool_ and queue_ cases (default: 1),\n"
    "                  and in the paused_ and learner_ cases (default: one for each CPU)\n"
    "  --pause N       the microseconds before each round of the paused_ cases (default: 150)\n"
    "  --input PATH    run the cases on a saved dict, which is only read: a memmap\n"
    "                  directory from pytorch/tensordict, or a native file\n"
    "  --quick         smaller data and fewer samples: under 10 seconds\n"
    "  --large         5000 rows of images (3 GB) instead of 1000\n"
    "  --scale N       N times the rows, or for 'many' the leaves\n"
    "  --json, --csv   print that instead of a table\n"
    "  --help, --version\n"
    "\n"
    "'vs floor' is our time over the floor's, so lower is better. docs/reference/performance.md\n"
    "describes the data sets that --list names.\n"
    "Mapped files are made in $TMPDIR, or else /var/tmp. The exit status is 0 if every\n"
    "result was right, 1 if not or on an error, and 2 for bad options.\n";

static const char *const backend_names[] = {
    [TDICT_HEAP] = "heap", [TDICT_SHM] = "shm", [TDICT_FILE] = "memmap"};

typedef struct request {
    settings with;
    report_format format;
    bool chosen_cases[MAX_CASES], any_case;
    bool chosen_backends[COUNT(backend_names)], any_backend;
} request;

volatile sig_atomic_t interrupted;

static const bench_case *cases[MAX_CASES];
static size_t case_count;

static void add_cases(const bench_case *list)
{
    while (list->name)
        cases[case_count++] = list++;
}

static void complain(const char *format, va_list args) __attribute__((format(printf, 1, 0)));

static void complain(const char *format, va_list args)
{
    int error = errno;
    fflush(stdout);
    clear_progress();
    fprintf(stderr, "tdbench: ");
    errno = error;
    vfprintf(stderr, format, args);
    fprintf(stderr, "\n");
}

void die(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    complain(format, args);
    va_end(args);
    remove_scratch();
    _exit(EXIT_FAILURE);
}

__attribute__((noreturn, format(printf, 1, 2))) static void usage_error(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    complain(format, args);
    va_end(args);
    exit(EXIT_USAGE);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory)
        die("out of memory");
    return memory;
}

static int parse_count(const char *option, const char *text, long most)
{
    char *end;
    long count = strtol(text, &end, 10);
    if (*end || count < 1 || count > most)
        usage_error("%s takes a number from 1 to %ld, not '%s'", option, most, text);
    return (int)count;
}

static void choose_case(request *asked, const char *name)
{
    size_t i = 0;
    while (i < case_count && strcmp(cases[i]->name, name) != 0)
        i++;
    if (i == case_count)
        usage_error("no case is called '%s'; --list shows them", name);
    asked->any_case = asked->chosen_cases[i] = true;
}

static void choose_backend(request *asked, const char *name)
{
    bool known = false;
    for (size_t i = 0; i < COUNT(backend_names); i++)
        if (strcmp(name, "all") == 0 || strcmp(name, backend_names[i]) == 0)
            known = asked->any_backend = asked->chosen_backends[i] = true;
    if (!known)
        usage_error("no backend is called '%s'; choose shm, memmap, heap or all", name);
}

static void choose_format(request *asked, report_format format)
{
    if (asked->format != AS_TABLE && asked->format != format)
        usage_error("choose one of --json and --csv");
    asked->format = format;
}

static void apply_option(request *asked, int option)
{
    switch (option) {
    case 'c':
        choose_case(asked, optarg);
        break;
    case 'b':
        choose_backend(asked, optarg);
        break;
    case 't':
        MUST(tdict_set_threads(parse_count("--threads", optarg, 256)));
        break;
    case 'w':
        asked->with.workers = parse_count("--workers", optarg, 256);
        asked->with.chose_workers = true;
        break;
    case 'p':
        asked->with.pause_us = parse_count("--pause", optarg, 1000000);
        break;
    case 's':
        asked->with.scale = parse_count("--scale", optarg, MAX_SCALE);
        break;
    case 'i':
        asked->with.input_path = optarg;
        break;
    case 'q':
        asked->with.quick = true;
        break;
    case 'L':
        asked->with.large = true;
        break;
    case 'j':
    case 'C':
        choose_format(asked, option == 'j' ? AS_JSON : AS_CSV);
        break;
    case 'l':
        for (size_t i = 0; i < case_count; i++)
            printf("%-22s %s\n", cases[i]->name, cases[i]->about);
        exit(EXIT_SUCCESS);
    case 'h':
        printf("%s", usage);
        exit(EXIT_SUCCESS);
    case 'V':
        printf("tdbench (libtdict) %s\n", tdict_version());
        exit(EXIT_SUCCESS);
    default:
        usage_error("try --help");
    }
}

static request parse_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"case", required_argument, NULL, 'c'},
        {"backend", required_argument, NULL, 'b'},
        {"threads", required_argument, NULL, 't'},
        {"workers", required_argument, NULL, 'w'},
        {"scale", required_argument, NULL, 's'},
        {"input", required_argument, NULL, 'i'},
        {"quick", no_argument, NULL, 'q'},
        {"large", no_argument, NULL, 'L'},
        {"json", no_argument, NULL, 'j'},
        {"csv", no_argument, NULL, 'C'},
        {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
        {"pause", required_argument, NULL, 'p'},
        {0},
    };
    request asked = {.with = {.scale = 1, .workers = 1, .pause_us = 150}};
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;)
        apply_option(&asked, option);
    if (optind < argc)
        usage_error("unexpected argument '%s'; to time a saved dict, use --input", argv[optind]);
    if (asked.with.input_path && (asked.with.large || asked.with.scale > 1))
        usage_error("--input has its own size, so --large and --scale do not go with it");
    if (asked.with.quick && asked.with.large)
        usage_error("choose one of --quick and --large");
    if (!asked.any_backend)
        asked.chosen_backends[TDICT_SHM] = asked.chosen_backends[TDICT_FILE] = true;
    return asked;
}

typedef struct run {
    const bench_case *which;
    tdict_backing backing;
} run;

static size_t list_runs(const request *asked, run *runs)
{
    size_t count = 0;
    for (size_t i = 0; i < case_count; i++)
        for (tdict_backing backing = TDICT_HEAP; backing <= TDICT_FILE; backing++)
            if ((asked->chosen_cases[i] || !asked->any_case) && asked->chosen_backends[backing] &&
                (backing != TDICT_HEAP || !(cases[i]->forked || cases[i]->needs_name)))
                runs[count++] = (run){cases[i], backing};
    return count;
}

static void note_signal(int number)
{
    interrupted = number;
}

int main(int argc, char **argv)
{
    add_cases(dict_cases);
    add_cases(worker_cases);
    add_cases(queue_cases);
    add_cases(bag_cases);
    add_cases(optimizer_cases);
    add_cases(frame_cases);
    request asked = parse_options(argc, argv);
    run runs[MAX_CASES * COUNT(backend_names)];
    size_t count = list_runs(&asked, runs), failures = 0;
    if (!count)
        usage_error(
            "those cases need memory that other processes can reach, which the heap is not");
    tdict *input = asked.with.input_path ? load_input(asked.with.input_path) : NULL;
    asked.with.input = input;
    /* Only so that the running case can remove its files. */
    signal(SIGINT, note_signal);
    signal(SIGTERM, note_signal);

    report_begin(asked.format, &asked.with);
    for (size_t i = 0; i < count; i++) {
        const char *backend = backend_names[runs[i].backing];
        show_progress(i, count, runs[i].which->name, backend);
        outcome result = run_case(&asked.with, runs[i].which, runs[i].backing);
        clear_progress();
        if (interrupted) {
            signal(interrupted, SIG_DFL);
            raise(interrupted);
        }
        result.backend = backend;
        report_outcome(asked.format, &result, i + 1 == count);
        failures += !result.verified;
    }
    report_end(asked.format);
    tdict_release(input);
    if (fflush(stdout) || ferror(stdout))
        die("cannot write the results");
    if (failures)
        die("%zu of %zu results were wrong", failures, count);
    return EXIT_SUCCESS;
}
