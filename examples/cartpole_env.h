/* Gymnasium's CartPole-v1, for many carts at once. */
#ifndef CARTPOLE_ENV_H
#define CARTPOLE_ENV_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum { X, SPEED, ANGLE, SPIN, STATE_SIZE };
enum { ACTIONS = 2, MAX_EPISODE_STEPS = 500 };

typedef float cart[STATE_SIZE];

static inline void cartpole_reset(cart state)
{
    for (int i = 0; i < STATE_SIZE; i++)
        state[i] = (float)(0.1 * drand48() - 0.05);
}

/* Action 1 pushes to the right, and 0 to the left. */
static inline void cartpole_step(int64_t count, const cart *now, const int64_t *action, cart *next,
                                 bool *fell)
{
    const double gravity = 9.8, pole_mass = 0.1, total_mass = 1.1, half_pole = 0.5, tick = 0.02;
    for (int64_t i = 0; i < count; i++) {
        const float *s = now[i];
        double sine = sinf(s[ANGLE]), cosine = cosf(s[ANGLE]), force = action[i] ? 10 : -10;
        double push = (force + pole_mass * half_pole * s[SPIN] * s[SPIN] * sine) / total_mass;
        double spin_gain = (gravity * sine - cosine * push) /
                           (half_pole * (4.0 / 3 - pole_mass * cosine * cosine / total_mass));
        double speed_gain = push - pole_mass * half_pole * spin_gain * cosine / total_mass;
        next[i][X] = (float)(s[X] + tick * s[SPEED]);
        next[i][SPEED] = (float)(s[SPEED] + tick * speed_gain);
        next[i][ANGLE] = (float)(s[ANGLE] + tick * s[SPIN]);
        next[i][SPIN] = (float)(s[SPIN] + tick * spin_gain);
        fell[i] = fabsf(next[i][X]) > 2.4 || fabsf(next[i][ANGLE]) > 12 * M_PI / 180;
    }
}

#endif
