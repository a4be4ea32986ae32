/* Q-learning on CartPole. Actors in a pool step their carts and feed a replay buffer, while this
 * process learns from it and publishes weights, until the poles stay up.
 *
 * usage: cartpole [ACTORS [SEED]] */
#include "cartpole_net.h"

#include <stdio.h>
#include <string.h>
#include <tdict/tdict.h>
#include <time.h>

enum { CARTS_PER_ACTOR = 32, STEPS_PER_ROUND = 100, UPDATES_PER_ROUND = 50, BATCH = 64 };
enum { CAPACITY = 200000, SOLVED_AT = 475, MAX_ROUNDS = 20000 };

#define MUST(call) ((call) ? (fprintf(stderr, "%s\n", tdict_last_error()), exit(1)) : (void)0)

#define OBS TDICT_KEY("obs")
#define ACTION TDICT_KEY("action")
#define NEXT_OBS TDICT_KEY("next", "obs")
#define FELL TDICT_KEY("next", "terminated")
#define AGE TDICT_KEY("age")     /* of the episode that is under way */
#define SCORE TDICT_KEY("score") /* the length of the one before */
#define WEIGHTS TDICT_KEY("weights")

static tdict_replay *replay;
static tdict_board *board;

static tdict_status start_actor(tdict_task *task)
{
    srand48((long)task->seed);
    cart *obs = tdict_data(task->dicts[0], OBS, TDICT_FLOAT32);
    for (int64_t i = 0; i < task->rows; i++)
        cartpole_reset(obs[i]);
    return tdict_populate(tdict_replay_data(replay));
}

/* One round in a worker, on its own rows of the two dicts. */
static tdict_status act(tdict_task *task)
{
    tdict *step = task->dicts[0], *episode = task->dicts[1], *policy;
    cart *obs = tdict_data(step, OBS, TDICT_FLOAT32);
    cart *next = tdict_data(step, NEXT_OBS, TDICT_FLOAT32);
    int64_t *action = tdict_data(step, ACTION, TDICT_INT64);
    bool *fell = tdict_data(step, FELL, TDICT_BOOL);
    int32_t *age = tdict_data(episode, AGE, TDICT_INT32);
    int32_t *score = tdict_data(episode, SCORE, TDICT_INT32);
    MUST(tdict_board_latest(board, &policy, NULL));
    const net *weights = tdict_data(policy, WEIGHTS, TDICT_FLOAT32);

    for (int t = 0; t < STEPS_PER_ROUND; t++) {
        for (int64_t i = 0; i < task->rows; i++)
            action[i] = drand48() < 0.1 ? lrand48() % 2 : net_choose(*weights, obs[i], &(float){0});
        cartpole_step(task->rows, obs, action, next, fell);
        MUST(tdict_replay_extend(replay, step, NULL, TDICT_FOREVER));
        memcpy(obs, next, (size_t)task->rows * sizeof *obs);
        for (int64_t i = 0; i < task->rows; i++)
            if (++age[i] == MAX_EPISODE_STEPS || fell[i]) {
                score[i] = age[i];
                age[i] = 0;
                cartpole_reset(obs[i]);
            }
    }
    tdict_release(policy);
    return TDICT_OK;
}

/* One round here. A fall costs 1, and the last published version is the target network. */
static void learn(net weights, tdict *batch)
{
    static net mean_square;
    const cart *obs = tdict_data(batch, OBS, TDICT_FLOAT32);
    const cart *next = tdict_data(batch, NEXT_OBS, TDICT_FLOAT32);
    const int64_t *action = tdict_data(batch, ACTION, TDICT_INT64);
    const bool *fell = tdict_data(batch, FELL, TDICT_BOOL);
    tdict *published;
    MUST(tdict_board_latest(board, &published, NULL));
    const net *target = tdict_data(published, WEIGHTS, TDICT_FLOAT32);

    for (int update = 0; update < UPDATES_PER_ROUND; update++) {
        net gradient = {0};
        MUST(tdict_replay_sample(replay, batch, NULL, 10));
        for (int i = 0; i < BATCH; i++) {
            float ahead;
            net_choose(*target, next[i], &ahead);
            net_backward(weights, obs[i], action[i], fell[i] ? -1 : 0.98f * fminf(ahead, 0),
                         gradient);
        }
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
    tdict *step, *episode, *model, *batch;
    MUST(tdict_new(TDICT_SHAPE(carts), &step));
    MUST(tdict_add(step, OBS, TDICT_FLOAT32, TDICT_SHAPE(STATE_SIZE)));
    MUST(tdict_add(step, ACTION, TDICT_INT64, TDICT_NO_DIMS));
    MUST(tdict_add(step, NEXT_OBS, TDICT_FLOAT32, TDICT_SHAPE(STATE_SIZE)));
    MUST(tdict_add(step, FELL, TDICT_BOOL, TDICT_NO_DIMS));
    MUST(tdict_share_memory_(step, NULL));
    MUST(tdict_new(TDICT_SHAPE(carts), &episode));
    MUST(tdict_add(episode, AGE, TDICT_INT32, TDICT_NO_DIMS));
    MUST(tdict_add(episode, SCORE, TDICT_INT32, TDICT_NO_DIMS));
    MUST(tdict_share_memory_(episode, NULL));
    MUST(tdict_new(TDICT_NO_DIMS, &model));
    MUST(tdict_add(model, WEIGHTS, TDICT_FLOAT32, TDICT_SHAPE(LAYERS, HIDDEN)));
    MUST(tdict_empty_like(step, TDICT_SHAPE(BATCH), NULL, &batch));
    net *weights = tdict_data(model, WEIGHTS, TDICT_FLOAT32);
    const int32_t *score = tdict_data(episode, SCORE, TDICT_INT32);
    srand48(seed);
    net_randomise(*weights);

    tdict_pool *pool;
    MUST(tdict_board_new(model, NULL, &board));
    MUST(tdict_replay_new(step, CAPACITY, TDICT_OPTS(tdict_replay_opts, .seed = seed), &replay));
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
        double elapsed = seconds() - start, steps = (double)tdict_replay_cursor(replay);
        if (round % 50 == 0 || mean_score >= SOLVED_AT)
            printf("%5.2f s  round %4d  episode length %3.0f  %.0f steps/s\n", elapsed, round,
                   mean_score, steps / elapsed);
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
