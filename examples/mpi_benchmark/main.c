/* Options, timing on all ranks at once, and the table. */
#include "mpibench.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_SAMPLES = 500, EXIT_USAGE = 2 };

static const char usage[] = "usage: mpirun -n RANKS mpibench [--quick] [CASE]\n"
                            "It needs 2 or more ranks. CASE is the start of a name in its table.\n";

int rank, ranks;
static bool quick;

void give_up(const char *reason)
{
    fprintf(stderr, "mpibench: rank %d: %s\n", rank, reason);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

/* Nanoseconds on the slowest rank. All get the same figure, and so take the same decisions. */
static double time_runs(step_fn *run, work *w, int repeats)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        run(w);
    double ns = (MPI_Wtime() - start) * 1e9;
    MPI_Allreduce(MPI_IN_PLACE, &ns, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return ns;
}

typedef struct timing {
    double library, floor;
} timing;

/* The two take turns, so that a busy moment slows them alike, and run equally often. */
static timing time_both(const bench_case *which, work *w, int repeats)
{
    if (which->forget)
        which->forget(w);
    double library = time_runs(which->run, w, repeats);
    return (timing){library, time_runs(which->floor, w, repeats)};
}

static timing measure(const bench_case *which, work *w)
{
    const double sample_ns = 500e3, budget_ns = quick ? 5e6 : 500e6;
    const int least_samples = quick ? 3 : 15;
    int repeats = 1, taken = 0;
    time_both(which, w, repeats); /* to warm up */
    while (!which->forget && time_both(which, w, repeats).library < sample_ns)
        repeats *= 2;

    double library[MAX_SAMPLES], floor[MAX_SAMPLES], spent = 0;
    for (; taken < least_samples || (taken < MAX_SAMPLES && spent < budget_ns); taken++) {
        timing both = time_both(which, w, repeats);
        library[taken] = both.library / repeats;
        floor[taken] = both.floor / repeats;
        spent += both.library + both.floor;
    }
    return (timing){median(library, taken), median(floor, taken)};
}

static bool verify(const bench_case *which, work *w)
{
    if (which->forget)
        which->forget(w);
    reset_values(w);
    which->run(w);
    bool right = which->verify(w);
    MPI_Allreduce(MPI_IN_PLACE, &right, 1, MPI_C_BOOL, MPI_LAND, MPI_COMM_WORLD);
    return right;
}

static bool run_case(const bench_case *which)
{
    work w = start_work(which, quick);
    timing ns = measure(which, &w);
    bool right = verify(which, &w);
    if (!rank)
        printf("| %-30s | %6d | %10" PRId64 " | %8s | %8s | %7.2fx | %-8s |\n", which->name,
               w.size.leaves, tdict_bytes(w.td), as_duration(ns.library).text,
               as_duration(ns.floor).text, ns.library / ns.floor, right ? "yes" : "FAILED");
    fflush(stdout);
    release_work(&w);
    return right;
}

/* The first case from `which` on whose name starts so, or NULL. */
static const bench_case *find_case(const bench_case *which, const char *start)
{
    while (which->name && strncmp(which->name, start, strlen(start)) != 0)
        which++;
    return which->name ? which : NULL;
}

static int run_cases(const char *chosen)
{
    if (!rank)
        printf("libtdict %s, %d ranks, %d thread%s each%s\n\n"
               "| case                           | leaves | bytes/rank |   median |    floor "
               "| vs floor | verified |\n"
               "|--------------------------------|-------:|-----------:|---------:|---------:"
               "|---------:|----------|\n",
               tdict_version(), ranks, tdict_threads(), tdict_threads() == 1 ? "" : "s",
               quick ? ", reduced sizes" : "");
    bool right = true;
    for (const bench_case *which = cases; (which = find_case(which, chosen)); which++)
        right &= run_case(which);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const char *chosen = "";
    bool usable = ranks >= 2;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--quick") == 0)
            quick = true;
        else if (!*chosen && find_case(cases, argv[i]))
            chosen = argv[i];
        else
            usable = false;
    }
    if (!usable && !rank)
        fputs(usage, stderr);
    int status = usable ? run_cases(chosen) : EXIT_USAGE;
    MPI_Finalize();
    return status;
}
