/* The physics of Gymnasium's CartPole-v1. */
#ifndef CARTPOLE_ENV_H
#define CARTPOLE_ENV_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

enum { X, SPEED, ANGLE, SPIN, STATE_SIZE };
enum { ACTIONS = 2, MAX_EPISODE_STEPS = 500 };

#define MAX_ANGLE 0.20943951023931953 /* 12 degrees */

typedef float cart[STATE_SIZE];

/* Each value takes 16 of the random bits. */
static inline void cartpole_reset(cart state, uint64_t bits)
{
    for (int i = 0; i < STATE_SIZE; i++, bits >>= 16)
        state[i] = 0.1f * ((float)(bits & 0xFFFF) + 0.5f) / 0x10000 - 0.05f;
}

/* Action 1 pushes to the right, and 0 to the left. Returns whether the episode has terminated. */
static inline bool cartpole_step(const cart now, int64_t action, cart next)
{
    const float gravity = 9.8f, mass = 1.1f, pole_mass = 0.1f, half_pole = 0.5f, tick = 0.02f;
    const float lever = pole_mass * half_pole / mass;
    float x = now[X], speed = now[SPEED], angle = now[ANGLE], spin = now[SPIN];
    /* A pole that has not fallen is so near upright that these series are as good as a float. */
    float square = angle * angle;
    float sine = angle * (1 - square * (1.0f / 6 - square * (1.0f / 120)));
    float cosine = 1 - square * (0.5f - square * (1.0f / 24 - square * (1.0f / 720)));
    float push = (float)(2 * action - 1) * (10 / mass) + lever * spin * spin * sine;
    float spin_gain =
        (gravity * sine - cosine * push) / (half_pole * 4 / 3 - lever * cosine * cosine);
    next[X] = x + tick * speed;
    next[SPEED] = speed + tick * (push - lever * spin_gain * cosine);
    next[ANGLE] = angle + tick * spin;
    next[SPIN] = spin + tick * spin_gain;
    return (fabsf(next[X]) > 2.4f) | (fabsf(next[ANGLE]) > (float)MAX_ANGLE);
}

#endif
