/* A Q-network with one hidden layer, and its update. */
#ifndef CARTPOLE_NET_H
#define CARTPOLE_NET_H

#include "cartpole_env.h"

#include <stdlib.h>

/* For each hidden unit: a weight from each input, a bias, and a weight to each action. */
enum { HIDDEN = 64, BIAS = STATE_SIZE, TO_ACTION, LAYERS = TO_ACTION + ACTIONS };

typedef float net[LAYERS][HIDDEN];

static const cart input_scale = {0.5f, 0.5f, 8, 0.8f};

static inline void net_randomise(net weights)
{
    for (int layer = 0; layer < TO_ACTION; layer++)
        for (int h = 0; h < HIDDEN; h++)
            weights[layer][h] = (float)(drand48() - 0.5);
}

static inline void net_forward(const net weights, const cart state, float *restrict hidden,
                               float value[ACTIONS])
{
    enum { LANES = 8 }; /* partial sums, which the compiler can keep in a vector */
    for (int h = 0; h < HIDDEN; h++)
        hidden[h] = weights[BIAS][h];
    for (int i = 0; i < STATE_SIZE; i++)
        for (int h = 0; h < HIDDEN; h++)
            hidden[h] += weights[i][h] * (state[i] * input_scale[i]);
    for (int h = 0; h < HIDDEN; h++)
        hidden[h] = hidden[h] > 0 ? hidden[h] : 0;
    for (int a = 0; a < ACTIONS; a++) {
        float sum[LANES] = {0};
        for (int h = 0; h < HIDDEN; h += LANES)
            for (int lane = 0; lane < LANES; lane++)
                sum[lane] += weights[TO_ACTION + a][h + lane] * hidden[h + lane];
        value[a] = 0;
        for (int lane = 0; lane < LANES; lane++)
            value[a] += sum[lane];
    }
}

/* Returns the better action, and its value. */
static inline int net_choose(const net weights, const cart state, float *best)
{
    float hidden[HIDDEN], value[ACTIONS];
    net_forward(weights, state, hidden, value);
    *best = value[value[1] > value[0]];
    return value[1] > value[0];
}

/* Add the gradient of half the squared error of one action's value. */
static inline void net_backward(const net weights, const cart state, int64_t action, float target,
                                float (*restrict gradient)[HIDDEN])
{
    float hidden[HIDDEN], value[ACTIONS], delta[HIDDEN];
    net_forward(weights, state, hidden, value);
    float error = value[action] - target;
    for (int h = 0; h < HIDDEN; h++)
        delta[h] = weights[TO_ACTION + action][h] * (hidden[h] > 0 ? error : 0);
    for (int h = 0; h < HIDDEN; h++)
        gradient[TO_ACTION + action][h] += error * hidden[h];
    for (int i = 0; i <= BIAS; i++) {
        float input = i == BIAS ? 1 : state[i] * input_scale[i];
        for (int h = 0; h < HIDDEN; h++)
            gradient[i][h] += delta[h] * input;
    }
}

/* RMSprop. */
static inline void net_descend(net weights, const net gradient, net mean_square)
{
    for (int layer = 0; layer < LAYERS; layer++)
        for (int h = 0; h < HIDDEN; h++) {
            float g = gradient[layer][h], *square = &mean_square[layer][h];
            *square += 0.01f * (g * g + 1e-6f - *square);
            weights[layer][h] -= 3e-4f * g / sqrtf(*square);
        }
}

#endif
