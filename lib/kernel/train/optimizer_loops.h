/* The kernels of optimizer_step.c, which includes this once for each instruction set, having
 * defined: OWN(name)      that set's name for a function TARGET         its attribute FLOATS a
 * vector of WIDTH floats, and ROOT(v) its square roots DOUBLES        as long a vector of doubles,
 * and WIDEN(p) one made of the floats at an address What is left after the last whole vector goes
 * to the portable set, whose vectors are scalars. */

#define WIDE_WIDTH ((WIDTH + 1) / 2)

TDI_INLINE TARGET FLOATS OWN(load)(const float *from)
{
    FLOATS vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

TDI_INLINE TARGET void OWN(store)(float *to, FLOATS vector)
{
    memcpy(to, &vector, sizeof vector);
}

static TARGET void OWN(add_squares)(double lanes[TDI_NORM_LANES], const float *values,
                                    int64_t count)
{
    DOUBLES sums[TDI_NORM_LANES / WIDE_WIDTH];
    memcpy(sums, lanes, sizeof sums);
    for (; count >= TDI_NORM_LANES; count -= TDI_NORM_LANES) {
        fetch_ahead(values);
#pragma GCC unroll 16
        for (size_t k = 0; k < TDI_COUNT(sums); k++, values += WIDE_WIDTH) {
            DOUBLES wide = WIDEN(values);
            sums[k] += wide * wide;
        }
    }
    memcpy(lanes, sums, sizeof sums);
    for (int64_t i = 0; i < count; i++)
        lanes[i] += (double)values[i] * values[i];
}

static TARGET void OWN(add)(float *out, const float *a, const float *b, int64_t count)
{
    int64_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH) {
        fetch_ahead(a + i);
        fetch_ahead(b + i);
        OWN(store)(out + i, OWN(load)(a + i) + OWN(load)(b + i));
    }
    for (; i < count; i++)
        out[i] = a[i] + b[i];
}

static TARGET void OWN(divide)(float *out, const float *values, float by, int64_t count)
{
    int64_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        OWN(store)(out + i, OWN(load)(values + i) / by);
    for (; i < count; i++)
        out[i] = values[i] / by;
}

TDI_INLINE TARGET FLOATS OWN(full_gradient)(const tdi_descent_rule *rule, const float *gradient,
                                            FLOATS p)
{
    FLOATS g = OWN(load)(gradient) * rule->unscale * rule->clip;
    if (rule->l2 != 0)
        g += p * rule->l2;
    return g;
}

static TARGET void OWN(sgd)(const tdi_descent_rule *given, float *values, const float *gradient,
                            float *momentum, int64_t count)
{
    const tdi_descent_rule rule = *given; /* which the stores then cannot change */
    int64_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH) {
        fetch_ahead(values + i);
        fetch_ahead(gradient + i);
        FLOATS p = OWN(load)(values + i), g = OWN(full_gradient)(&rule, gradient + i, p);
        if (momentum) {
            fetch_ahead(momentum + i);
            FLOATS b = OWN(load)(momentum + i) * rule.keep[0] + g * rule.take[0];
            OWN(store)(momentum + i, b);
            if (rule.nesterov)
                b = g + b * rule.keep[0];
            g = b;
        }
        OWN(store)(values + i, p - g * rule.rate);
    }
    if (WIDTH > 1 && i < count)
        portable_sgd(given, values + i, gradient + i, momentum ? momentum + i : NULL, count - i);
}

static TARGET void OWN(adam)(const tdi_descent_rule *given, float *values, const float *gradient,
                             float *mean, float *square, int64_t count)
{
    const tdi_descent_rule rule = *given;
    int64_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH) {
        fetch_ahead(values + i);
        fetch_ahead(gradient + i);
        fetch_ahead(mean + i);
        fetch_ahead(square + i);
        FLOATS p = OWN(load)(values + i), g = OWN(full_gradient)(&rule, gradient + i, p);
        FLOATS m = OWN(load)(mean + i) * rule.keep[0] + g * rule.take[0];
        FLOATS v = OWN(load)(square + i) * rule.keep[1] + g * rule.take[1] * g;
        OWN(store)(mean + i, m);
        OWN(store)(square + i, v);
        FLOATS move = m * rule.rate / (ROOT(v) * rule.correction + rule.eps);
        OWN(store)(values + i, p * rule.shrink - move);
    }
    if (WIDTH > 1 && i < count)
        portable_adam(given, values + i, gradient + i, mean + i, square + i, count - i);
}

static const tdi_descent OWN(kernels) = {OWN(add_squares), OWN(add), OWN(divide), OWN(sgd),
                                         OWN(adam)};

#undef WIDTH
#undef WIDE_WIDTH
#undef OWN
#undef TARGET
#undef FLOATS
#undef ROOT
#undef DOUBLES
#undef WIDEN
