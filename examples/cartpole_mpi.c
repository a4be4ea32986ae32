/* Q-learning on CartPole across hosts, with one rank and a pool of actors on each. The actors'
 * steps go to rank 0's replay buffer, all ranks learn from shares of its samples, and the weights
 * come back to every host's board. With the same number of ranks, every run is the same.
 *
 * usage: [mpirun --map-by node --bind-to none -n HOSTS] cartpole_mpi */
#include "cartpole_agent.h"

#include <stdio.h>
#include <string.h>
#include <tdict/mpi.h>

enum { ACTORS = 2, STEPS_PER_ROUND = 10, UPDATES_PER_ROUND = 3, BATCH_PER_RANK = 128 };
enum { ROUNDS_PER_TRIAL = 10, TRIAL_EPISODES = 100, MAX_ROUNDS = 2000, SEED = 0 };
enum { ROOT = 0, TIMEOUT = 60 /* seconds */ };

#define SCORE TDICT_KEY("score")

static tdict_board *board;
static tdict_mpi *mpi;
static tdict_replay *replay; /* on the root */

/* The other ranks would wait for this one for ever, so abort them too. */
static void give_up(void)
{
    int started;
    fprintf(stderr, "%s\n", tdict_last_error());
    MPI_Initialized(&started);
    if (started)
        MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

/* One round in an actor, into its own rows of the rollout. It was forked before the rank was known,
 * so the command is what tells the hosts' random numbers apart. */
static tdict_status act(tdict_task *task)
{
    static cart carts[CARTS_PER_ACTOR];
    static int age[CARTS_PER_ACTOR];
    tdict *policy;
    MUST(tdict_board_latest(board, &policy, NULL));
    srand48((long)(task->seed + (uint64_t)task->command));

    for (int64_t row = 0; row < task->rows; row += CARTS_PER_ACTOR) {
        steps now = steps_of(task->dicts[0], row, CARTS_PER_ACTOR);
        for (int i = 0; i < CARTS_PER_ACTOR; i++)
            if (!age[i])
                cartpole_reset(carts[i], random_bits());
        memcpy(now.obs, carts, sizeof carts);
        explore(*weights_of(policy), now);
        memcpy(carts, now.next, sizeof carts);
        for (int i = 0; i < CARTS_PER_ACTOR; i++)
            age[i] = now.fell[i] ? 0 : (age[i] + 1) % MAX_EPISODE_STEPS;
    }
    tdict_release(policy);
    return TDICT_OK;
}

/* The root samples for a whole round, and deals each rank its share. */
static tdict *draw_share(void)
{
    int64_t ranks = tdict_mpi_size(mpi), each = UPDATES_PER_ROUND * BATCH_PER_RANK;
    tdict *sample = NULL, *shares = NULL, *share;
    if (replay) {
        sample = new_steps(ranks * each);
        MUST(tdict_replay_sample(replay, sample, NULL, TIMEOUT));
        MUST(tdict_view(sample, TDICT_SHAPE(ranks, each), &shares));
    }
    MUST(tdict_mpi_scatter(mpi, shares, ROOT, NULL, &share));
    tdict_release(shares);
    tdict_release(sample);
    return share;
}

/* One round on every rank. The last published version is the target network. */
static void learn(const tdict *model, tdict_optimizer *optimizer)
{
    tdict *share = draw_share(), *gradient = new_model(), *target;
    MUST(tdict_board_latest(board, &target, NULL));
    for (int update = 0; update < UPDATES_PER_ROUND; update++) {
        steps batch = steps_of(share, update * BATCH_PER_RANK, BATCH_PER_RANK);
        MUST(tdict_zero_(gradient));
        add_gradient(*weights_of(model), *weights_of(target), batch, *weights_of(gradient));
        MUST(tdict_mpi_optimizer_step(mpi, optimizer, gradient, NULL));
    }
    tdict_release(target);
    tdict_release(gradient);
    tdict_release(share);
}

static int episode_length(const net weights)
{
    cart now, next;
    bool fell = false;
    int length = 0;
    for (cartpole_reset(now, random_bits()); !fell && length < MAX_EPISODE_STEPS; length++) {
        int64_t action = net_choose(weights, now, &(float){0});
        fell = cartpole_step(now, action, next);
        memcpy(now, next, sizeof now);
    }
    return length;
}

/* Each host tries what is on its board on new episodes. All get the worst host's mean length. */
static double evaluate(void)
{
    tdict *policy, *result;
    MUST(tdict_board_latest(board, &policy, NULL));
    MUST(tdict_new(TDICT_NO_DIMS, &result));
    MUST(tdict_add(result, SCORE, TDICT_FLOAT64, TDICT_NO_DIMS));
    double *mean = tdict_data(result, SCORE, TDICT_FLOAT64);
    for (int i = 0; i < TRIAL_EPISODES; i++)
        *mean += (double)episode_length(*weights_of(policy)) / TRIAL_EPISODES;
    MUST(tdict_mpi_all_reduce_(mpi, result, TDICT_REDUCE_MIN));
    double worst = *mean;
    tdict_release(result);
    tdict_release(policy);
    return worst;
}

static bool train(tdict *model, tdict_pool *pool, const tdict *rollout)
{
    int rank = tdict_mpi_rank(mpi), ranks = tdict_mpi_size(mpi);
    tdict_optimizer *optimizer;
    tdict_optimizer_opts adam = {.struct_size = sizeof adam};
    MUST(tdict_optimizer_defaults(TDICT_ADAM, &adam));
    adam.lr = 0.02;
    MUST(tdict_optimizer_new(model, &adam, &optimizer));
    srand48(SEED + 1 + rank);

    double score = 0, start = MPI_Wtime();
    for (int round = 1; round <= MAX_ROUNDS && score < SOLVED_AT; round++) {
        MUST(tdict_pool_send(pool, TDICT_ALL_WORKERS, round * ranks + rank));
        if (round > 1)
            learn(model, optimizer);
        MUST(tdict_pool_wait(pool, TIMEOUT));
        MUST(tdict_mpi_extend(mpi, replay, rollout, ROOT, TIMEOUT));
        MUST(tdict_mpi_publish(mpi, board, model, ROOT));
        if (round % ROUNDS_PER_TRIAL)
            continue;
        score = evaluate();
        if (rank == ROOT)
            printf("%5.2f s  round %4d  episode length %3.0f\n", MPI_Wtime() - start, round, score);
    }
    tdict_optimizer_release(optimizer);
    return score >= SOLVED_AT;
}

int main(int argc, char **argv)
{
    tdict *model = new_model(), *rollout = new_steps(ACTORS * CARTS_PER_ACTOR * STEPS_PER_ROUND);
    srand48(SEED); /* alike on every rank */
    net_randomise(*weights_of(model));

    /* The actors come first, as a child forked after MPI_Init() would inherit MPI's connections and
     * registered memory, without its threads. */
    tdict_pool *pool;
    MUST(tdict_share_memory_(rollout, NULL));
    MUST(tdict_board_new(model, NULL, &board));
    MUST(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = ACTORS, .seed = SEED,
                                   .dicts = &rollout, .dict_count = 1, .run = act),
                        TIMEOUT, &pool));

    MPI_Init(&argc, &argv);
    MUST(tdict_mpi_new(MPI_COMM_WORLD, &mpi));
    bool is_root = tdict_mpi_rank(mpi) == ROOT;
    if (is_root)
        MUST(tdict_replay_new(rollout, CAPACITY, NULL, TDICT_OPTS(tdict_replay_opts, .seed = SEED),
                              &replay));
    bool solved = train(model, pool, rollout);
    if (is_root)
        puts(solved ? "the poles stay up" : "the poles still fall");

    tdict_replay_release(replay);
    tdict_mpi_release(mpi);
    tdict_pool_release(pool);
    tdict_board_release(board);
    tdict_release(rollout);
    tdict_release(model);
    MPI_Finalize();
    return !solved;
}
