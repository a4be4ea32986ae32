/* What is timed, its floor, and how its result is checked. */
#include "mpibench.h"

enum { ROOT = 0, RECEIVER = 1 };
enum { LIBRARY, FLOOR };

static extent extent_of(data_set data, bool quick)
{
    int64_t large = quick ? 1 << 17 : 1 << 23;
    switch (data) {
    case LARGE:
        return (extent){8, large};
    case LARGE_SHARE:
        return (extent){8, large / ranks};
    case WEIGHTS:
        return (extent){100, quick ? 2500 : 250000};
    case MANY:
        return (extent){900, 16};
    default:
        return (extent){2, 16};
    }
}

work start_work(const bench_case *which, bool quick)
{
    work w = {.size = extent_of(which->data, quick), .backing = which->backing};
    MUST(tdict_mpi_new(MPI_COMM_WORLD, &w.mpi));
    w.td = new_floats(w.size, w.backing);
    w.floats = (int)(w.size.leaves * w.size.length);
    w.bare = new_floats((extent){1, w.floats}, w.backing);
    w.buffer = leaf_of(w.bare, 0);
    if (which->set_up)
        which->set_up(&w);
    return w;
}

static tdict *row_of(const work *w, int owner)
{
    tdict *row;
    MUST(tdict_index(w->whole, TDICT_AT(owner), &row));
    return row;
}

/* Give every dict and row different values, so that a check passes only if the data did arrive. */
void reset_values(work *w)
{
    fill(w->td, w->size, values_of(rank));
    for (int owner = 0; w->whole && owner < ranks; owner++) {
        tdict *row = row_of(w, owner);
        fill(row, w->size, values_of(ranks + owner));
        tdict_release(row);
    }
    if (w->board) /* both of its copies, as the next version may land in either */
        for (int copy = 0; copy < 2; copy++)
            MUST(tdict_board_publish(w->board, w->td));
}

void release_work(work *w)
{
    for (int i = LIBRARY; i <= FLOOR; i++) {
        tdict_optimizer_release(w->optimizers[i]);
        tdict_release(w->parameters[i]);
    }
    tdict_release(w->mean_gradient);
    tdict_board_release(w->board);
    tdict_release(w->bare_whole);
    tdict_release(w->bare);
    tdict_release(w->whole);
    tdict_release(w->td);
    tdict_mpi_release(w->mpi);
}

/* Sending. A dict's send is synchronous, so the floor's is too. */

static void send_dict(work *w)
{
    if (rank == ROOT)
        MUST(tdict_mpi_send(w->mpi, w->td, RECEIVER, 0));
    else if (rank == RECEIVER)
        MUST(tdict_mpi_receive_(w->mpi, w->td, ROOT, 0, NULL));
}

static void send_to_new(work *w)
{
    if (rank != RECEIVER) {
        send_dict(w);
        return;
    }
    tdict_release(w->td);
    MUST(tdict_mpi_receive(w->mpi, ROOT, 0, NULL, &w->td, NULL));
}

static void bare_send(work *w)
{
    if (rank == ROOT)
        MPI_Ssend(w->buffer, w->floats, MPI_FLOAT, RECEIVER, 0, MPI_COMM_WORLD);
    else if (rank == RECEIVER)
        MPI_Recv(w->buffer, w->floats, MPI_FLOAT, ROOT, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static bool was_sent(work *w)
{
    return holds(w->td, w->size, values_of(rank == RECEIVER ? ROOT : rank));
}

/* The sender's dict becomes the first half of each leaf of another. */
static void take_view(work *w)
{
    if (rank != ROOT)
        return;
    tdict *longer = new_floats((extent){w->size.leaves, 2 * w->size.length}, w->backing);
    tdict_release(w->td);
    MUST(tdict_index(longer, TDICT_RANGE(0, w->size.length), &w->td));
    tdict_release(longer);
}

static void start_afresh(work *w)
{
    tdict_mpi_release(w->mpi);
    tdict_release(w->td);
    w->td = new_floats(w->size, w->backing);
    MUST(tdict_mpi_new(MPI_COMM_WORLD, &w->mpi));
}

/* Broadcasting and publishing */

static void broadcast(work *w)
{
    MUST(tdict_mpi_broadcast_(w->mpi, w->td, ROOT));
}

static void bare_broadcast(work *w)
{
    MPI_Bcast(w->buffer, w->floats, MPI_FLOAT, ROOT, MPI_COMM_WORLD);
}

static bool was_broadcast(work *w)
{
    return holds(w->td, w->size, values_of(ROOT));
}

static void make_board(work *w)
{
    MUST(tdict_board_new(w->td, NULL, &w->board));
}

static void publish(work *w)
{
    MUST(tdict_mpi_publish(w->mpi, w->board, w->td, ROOT));
}

static bool was_published(work *w)
{
    tdict *latest;
    MUST(tdict_board_latest(w->board, &latest, NULL));
    bool right = holds(latest, w->size, values_of(ROOT));
    tdict_release(latest);
    return right;
}

/* Scattering and gathering */

typedef tdict_status copy_fn(const tdict *td, const tdict_place *place, tdict **out);

static void make_whole(work *w, copy_fn *copy)
{
    tdict *stack;
    MUST(tdict_lazy_stack(&w->td, 1, 0, &stack));
    for (int owner = 1; owner < ranks; owner++)
        MUST(tdict_append_member(stack, w->td));
    MUST(copy(stack, TDICT_OPTS(tdict_place, .backing = w->backing), &w->whole));
    tdict_release(stack);
    w->bare_whole = new_floats((extent){1, (int64_t)w->floats * ranks}, w->backing);
    w->whole_buffer = leaf_of(w->bare_whole, 0);
}

static void lazy_whole(work *w)
{
    make_whole(w, tdict_clone);
}

static void dense_whole(work *w)
{
    make_whole(w, tdict_contiguous);
}

static void scatter(work *w)
{
    MUST(tdict_mpi_scatter_(w->mpi, w->td, w->whole, ROOT));
}

static void bare_scatter(work *w)
{
    MPI_Scatter(w->whole_buffer, w->floats, MPI_FLOAT, w->buffer, w->floats, MPI_FLOAT, ROOT,
                MPI_COMM_WORLD);
}

static bool was_scattered(work *w)
{
    return holds(w->td, w->size, values_of(ranks + rank));
}

static void all_gather(work *w)
{
    MUST(tdict_mpi_all_gather_(w->mpi, w->whole, w->td));
}

static void bare_all_gather(work *w)
{
    MPI_Allgather(w->buffer, w->floats, MPI_FLOAT, w->whole_buffer, w->floats, MPI_FLOAT,
                  MPI_COMM_WORLD);
}

static bool has_all_parts(work *w)
{
    bool right = true;
    for (int owner = 0; owner < ranks; owner++) {
        tdict *row = row_of(w, owner);
        right &= holds(row, w->size, values_of(owner));
        tdict_release(row);
    }
    return right;
}

static void gather(work *w)
{
    MUST(tdict_mpi_gather_(w->mpi, w->whole, w->td, ROOT));
}

static void bare_gather(work *w)
{
    MPI_Gather(w->buffer, w->floats, MPI_FLOAT, w->whole_buffer, w->floats, MPI_FLOAT, ROOT,
               MPI_COMM_WORLD);
}

static bool was_gathered(work *w)
{
    return rank != ROOT || has_all_parts(w);
}

/* Reducing. Repeated sums reach infinity, which takes no longer to add. */

static void sum(work *w)
{
    MUST(tdict_mpi_all_reduce_(w->mpi, w->td, TDICT_REDUCE_SUM));
}

static void average(work *w)
{
    MUST(tdict_mpi_all_reduce_(w->mpi, w->td, TDICT_REDUCE_MEAN));
}

static void bare_sum(work *w)
{
    MPI_Allreduce(MPI_IN_PLACE, w->buffer, w->floats, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static bool was_summed(work *w)
{
    return holds(w->td, w->size, sum_of_all());
}

static bool was_averaged(work *w)
{
    return holds(w->td, w->size, mean_of_all());
}

/* Clipping and AdamW. The floor's optimizer is handed the mean, so the two must end alike. */

static void make_optimizers(work *w)
{
    tdict_optimizer_opts opts = {.struct_size = sizeof opts};
    MUST(tdict_optimizer_defaults(TDICT_ADAMW, &opts));
    opts.max_norm = 1;
    for (int i = LIBRARY; i <= FLOOR; i++) {
        w->parameters[i] = new_floats(w->size, w->backing);
        fill(w->parameters[i], w->size, values_of(ROOT));
        MUST(tdict_optimizer_new(w->parameters[i], &opts, &w->optimizers[i]));
    }
    w->mean_gradient = new_floats(w->size, w->backing);
    fill(w->mean_gradient, w->size, mean_of_all());
}

static void step(work *w)
{
    MUST(tdict_mpi_optimizer_step(w->mpi, w->optimizers[LIBRARY], w->td, NULL));
}

static void sum_and_step(work *w)
{
    bare_sum(w);
    MUST(tdict_optimizer_step(w->optimizers[FLOOR], w->mean_gradient, NULL));
}

static bool stepped_alike(work *w)
{
    tdict *states[2];
    bool alike;
    sum_and_step(w); /* to catch up with the run that is being checked */
    for (int i = LIBRARY; i <= FLOOR; i++)
        MUST(tdict_optimizer_state(w->optimizers[i], &states[i]));
    MUST(tdict_allclose(states[LIBRARY], states[FLOOR], &(tdict_tolerance){.rtol = 1e-4}, &alike));
    tdict_release(states[LIBRARY]);
    tdict_release(states[FLOOR]);
    return alike && !holds(w->parameters[LIBRARY], w->size, values_of(ROOT));
}

#define SEND .run = send_dict, .floor = bare_send, .verify = was_sent
#define BROADCAST .run = broadcast, .floor = bare_broadcast, .verify = was_broadcast
#define PUBLISH .run = publish, .floor = bare_broadcast, .verify = was_published
#define SCATTER .run = scatter, .floor = bare_scatter, .verify = was_scattered
#define GATHER .run = gather, .floor = bare_gather, .verify = was_gathered
#define ALL_GATHER .run = all_gather, .floor = bare_all_gather, .verify = has_all_parts
#define SUM .run = sum, .floor = bare_sum, .verify = was_summed

const bench_case cases[] = {
    {"send", LARGE, SEND},
    {"send, in shm", LARGE, SEND, .backing = TDICT_SHM},
    {"send a view", LARGE, SEND, .set_up = take_view},
    {"send", MANY, SEND},
    {"send, first time", MANY, SEND, .forget = start_afresh},
    {"send to a new dict, first time", MANY, .run = send_to_new, .floor = bare_send,
     .verify = was_sent, .forget = start_afresh},
    {"send", TINY, SEND},
    {"broadcast", LARGE, BROADCAST},
    {"broadcast", TINY, BROADCAST},
    {"publish", LARGE, PUBLISH, .set_up = make_board, .backing = TDICT_SHM},
    {"publish", TINY, PUBLISH, .set_up = make_board, .backing = TDICT_SHM},
    {"scatter a lazy stack", LARGE_SHARE, SCATTER, .set_up = lazy_whole},
    {"scatter a dense dict", LARGE_SHARE, SCATTER, .set_up = dense_whole},
    {"scatter a lazy stack", TINY, SCATTER, .set_up = lazy_whole},
    {"gather to a lazy stack", LARGE_SHARE, GATHER, .set_up = lazy_whole},
    {"gather to a dense dict", LARGE_SHARE, GATHER, .set_up = dense_whole},
    {"gather to a lazy stack", TINY, GATHER, .set_up = lazy_whole},
    {"all-gather to a lazy stack", LARGE_SHARE, ALL_GATHER, .set_up = lazy_whole},
    {"all-gather to a lazy stack", TINY, ALL_GATHER, .set_up = lazy_whole},
    {"all-reduce, sum", LARGE, SUM},
    {"all-reduce, mean", LARGE, .run = average, .floor = bare_sum, .verify = was_averaged},
    {"all-reduce, sum", MANY, SUM},
    {"all-reduce, sum", TINY, SUM},
    {"optimizer step", WEIGHTS, .run = step, .floor = sum_and_step, .verify = stepped_alike,
     .set_up = make_optimizers},
    {0},
};
