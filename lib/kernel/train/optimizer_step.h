/* The arithmetic of an optimizer, on runs of float32. Every instruction set gives the same bits. */
#ifndef TDI_KERNEL_TRAIN_OPTIMIZER_STEP_H
#define TDI_KERNEL_TRAIN_OPTIMIZER_STEP_H

#include "kernel/simd/isa.h"

enum { TDI_NORM_LANES = 16 };

/* One update of one parameter. The gradient is `g * unscale * clip + l2 * p`. */
typedef struct tdi_descent_rule {
    float unscale, clip, l2;
    float rate;
    float keep[2], take[2]; /* each moment becomes `keep * moment + take * sample` */
    bool nesterov;
    float shrink, correction, eps; /* Adam: factors of the parameter and of the root */
} tdi_descent_rule;

typedef struct tdi_descent {
    /* Element i goes to lane i % TDI_NORM_LANES. No square of a float overflows a double. */
    void (*add_squares)(double lanes[TDI_NORM_LANES], const float *values, int64_t count);
    /* `out` may be an input. */
    void (*add)(float *out, const float *a, const float *b, int64_t count);
    void (*divide)(float *out, const float *values, float by, int64_t count);
    /* `momentum` may be NULL. */
    void (*sgd)(const tdi_descent_rule *rule, float *values, const float *gradient, float *momentum,
                int64_t count);
    void (*adam)(const tdi_descent_rule *rule, float *values, const float *gradient, float *mean,
                 float *square, int64_t count);
} tdi_descent;

const tdi_descent *tdi_descent_for(const tdi_simd *isa);

#endif
