/* A plain shared library, which knows nothing of Python. */
#include <tdict/tdict.h>

#define X TDICT_KEY("x")

tdict_status scale(tdict *td, float factor)
{
    float *x = tdict_data(td, X, TDICT_FLOAT32);
    if (!x)
        return TDICT_E_ARG;
    for (int64_t row = 0; row < tdict_batch_size(td).dims[0]; row++)
        x[row] *= factor;
    return TDICT_OK;
}

double last(const tdict *td)
{
    const float *x = tdict_const_data(td, X, TDICT_FLOAT32);
    return x ? x[tdict_batch_size(td).dims[0] - 1] : -1;
}

tdict_status add_key(tdict *td)
{
    return tdict_add(td, TDICT_KEY("new"), TDICT_BOOL, TDICT_NO_DIMS);
}

tdict_status zeros(int64_t rows, tdict **out)
{
    tdict_status status = tdict_new(TDICT_SHAPE(rows), out);
    return status ? status : tdict_add(*out, X, TDICT_FLOAT32, TDICT_NO_DIMS);
}

tdict_status relabel(tdict *td, const char *label)
{
    return tdict_set_string_(td, TDICT_KEY("label"), label);
}
