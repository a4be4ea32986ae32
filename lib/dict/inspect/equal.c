/* Comparing dicts: the walk that queues a copy, with each pair of leaves compared instead. */
#include "dict/write/txn.h"

tdict_status tdict_allclose(const tdict *a, const tdict *b, const tdict_tolerance *tolerance,
                            bool *out)
{
    static const tdict_tolerance as_in_pytorch = {.rtol = 1e-5, .atol = 1e-8};
    TDI_REQUIRE(out);
    *out = false;
    TDI_REQUIRE(a);
    TDI_REQUIRE(b);
    if (tolerance && !(tolerance->rtol >= 0 && tolerance->atol >= 0))
        return tdi_fail(TDICT_E_ARG, "tolerances %g and %g must not be negative", tolerance->rtol,
                        tolerance->atol);
    TDI_TXN(txn);
    txn.tolerance = tolerance ? tolerance : &as_in_pytorch;
    tdict_status status = tdi_txn_copy(&txn, a, NULL, b, NULL);
    *out = status == TDICT_OK;
    bool differ = status == TDICT_E_KEY || status == TDICT_E_SHAPE || status == TDICT_E_DTYPE;
    return differ ? TDICT_OK : status;
}

tdict_status tdict_equal(const tdict *a, const tdict *b, bool *out)
{
    return tdict_allclose(a, b, &(tdict_tolerance){0}, out);
}
