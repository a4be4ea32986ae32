/* Q-learning on CartPole. Actors in a pool step their carts and feed a replay buffer, while this
 * process learns from it and publishes weights, until the poles stay up.
 *
 * usage: cartpole [ACTORS [SEED]] */
#include "cartpole_agent.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

enum { STEPS_PER_ROUND = 100, UPDATES_PER_ROUND = 50, BATCH = 64, MAX_ROUNDS = 20000 };

#define AGE TDICT_KEY("age")     /* of the episode that is under way */
#define SCORE TDICT_KEY("score") /* the length of the one before */

static tdict_replay *replay;
static tdict_board *board;

static void give_up(void)
{
    fprintf(stderr, "%s\n", tdict_last_error());
    exit(1);
}

static tdict_status start_actor(tdict_task *task)
{
    srand48((long)task->seed);
    cart *obs = tdict_data(task->dicts[0], OBS, TDICT_FLOAT32);
    for (int64_t i = 0; i < task->rows; i++)
        cartpole_reset(obs[i], random_bits());
    return tdict_populate(tdict_replay_data(replay));
}

/* One round in a worker, on its own rows of the two dicts. */
static tdict_status act(tdict_task *task)
{
    tdict *step = task->dicts[0], *episode = task->dicts[1], *policy;
    steps now = steps_of(step, 0, task->rows);
    int32_t *age = tdict_data(episode, AGE, TDICT_INT32);
    int32_t *score = tdict_data(episode, SCORE, TDICT_INT32);
    MUST(tdict_board_latest(board, &policy, NULL));

    for (int t = 0; t < STEPS_PER_ROUND; t++) {
        explore(*weights_of(policy), now);
        MUST(tdict_replay_extend(replay, step, TDICT_FOREVER, NULL));
        memcpy(now.obs, now.next, (size_t)task->rows * sizeof(cart));
        for (int64_t i = 0; i < task->rows; i++)
            if (++age[i] == MAX_EPISODE_STEPS || now.fell[i]) {
                score[i] = age[i];
                age[i] = 0;
                cartpole_reset(now.obs[i], random_bits());
            }
    }
    tdict_release(policy);
    return TDICT_OK;
}

/* One round here. The last published version is the target network. */
static void learn(net weights, tdict *batch)
{
    static net mean_square;
    tdict *published;
    MUST(tdict_board_latest(board, &published, NULL));

    for (int update = 0; update < UPDATES_PER_ROUND; update++) {
        net gradient = {0};
        MUST(tdict_replay_sample(replay, batch, NULL, 10));
        add_gradient(weights, *weights_of(published), steps_of(batch, 0, BATCH), gradient);
        net_descend(weights, gradient, mean_square);
    }
    tdict_release(published);
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv)
{
    int actors = argc > 1 ? atoi(argv[1]) : 2, seed = argc > 2 ? atoi(argv[2]) : 0;
    if (actors < 1 || actors > TDICT_MAX_WORKERS)
        return fprintf(stderr, "usage: cartpole [ACTORS [SEED]]\n"), 2;
    int carts = actors * CARTS_PER_ACTOR;
    tdict *step = new_steps(carts), *batch = new_steps(BATCH), *model = new_model(), *episode;
    MUST(tdict_share_memory_(step, NULL));
    MUST(tdict_new(TDICT_SHAPE(carts), &episode));
    MUST(tdict_add(episode, AGE, TDICT_INT32, TDICT_NO_DIMS));
    MUST(tdict_add(episode, SCORE, TDICT_INT32, TDICT_NO_DIMS));
    MUST(tdict_share_memory_(episode, NULL));
    net *weights = weights_of(model);
    const int32_t *score = tdict_data(episode, SCORE, TDICT_INT32);
    srand48(seed);
    net_randomise(*weights);

    tdict_pool *pool;
    MUST(tdict_board_new(model, NULL, &board));
    MUST(tdict_replay_new(step, CAPACITY, NULL, TDICT_OPTS(tdict_replay_opts, .seed = seed),
                          &replay));
    MUST(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = actors, .seed = seed,
                                   .dicts = (tdict *[]){step, episode}, .dict_count = 2,
                                   .init = start_actor, .run = act),
                        10, &pool));

    double start = seconds(), mean_score = 0;
    for (int round = 1; round <= MAX_ROUNDS && mean_score < SOLVED_AT; round++) {
        MUST(tdict_pool_send(pool, TDICT_ALL_WORKERS, 0));
        learn(*weights, batch);
        MUST(tdict_pool_wait(pool, 10));
        MUST(tdict_board_publish(board, model));

        mean_score = 0;
        for (int i = 0; i < carts; i++)
            mean_score += (double)score[i] / carts;
        double elapsed = seconds() - start, taken = (double)tdict_replay_cursor(replay);
        if (round % 50 == 0 || mean_score >= SOLVED_AT)
            printf("%5.2f s  round %4d  episode length %3.0f  %.0f steps/s\n", elapsed, round,
                   mean_score, taken / elapsed);
    }
    puts(mean_score >= SOLVED_AT ? "the poles stay up" : "the poles still fall");

    tdict_pool_release(pool);
    tdict_replay_release(replay);
    tdict_board_release(board);
    tdict_release(batch);
    tdict_release(model);
    tdict_release(episode);
    tdict_release(step);
    return mean_score < SOLVED_AT;
}
