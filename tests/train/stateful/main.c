/* Stateful tensors, their ledger and placement, in RAM over files and on a GPU. */
#include "stateful.h"

tdict_device fast;
tdict_ledger *ledger;
tdict_stateful *tensors[MAX_TENSORS];
int tensor_count;

/* The ledger goes first, and has to last. */
void release_ledger(void)
{
    tdict_ledger_release(ledger);
    ledger = NULL;
    while (tensor_count)
        tdict_stateful_release(tensors[--tensor_count]);
}

void start_ledger(int64_t capacity)
{
    release_ledger();
    OK(tdict_memory_set_total(fast, capacity, 1));
    OK(tdict_ledger_new(fast, NULL, &ledger));
}

void choose_tier(bool gpu)
{
    gpu ? use_gpu() : use_no_gpu();
    fast = tdict_fast_device();
    ck_assert_str_eq(tdict_device_name(fast), gpu ? "cuda:0" : "ram");
}

tdict_tensor *ramp(tdict_device device, tdict_shape shape, float first, float step)
{
    tdict_tensor *tensor;
    OK(tdict_tensor_new(TDICT_FLOAT32, shape, NULL, &tensor));
    float *values = tdict_tensor_array(tensor)->data;
    for (int64_t i = 0, count = tdict_tensor_usage(tensor).host / 4; i < count; i++)
        values[i] = first + step * (float)i;
    OK(tdict_tensor_move_(tensor, device));
    return tensor;
}

bool is_ramp(const tdict_tensor *tensor, float first, float step)
{
    tdict_tensor *copy;
    OK(tdict_tensor_clone(tensor, TDICT_IN_HEAP, &copy));
    const float *values = tdict_tensor_array(copy)->data;
    bool same = true;
    for (int64_t i = 0, count = tdict_tensor_usage(copy).host / 4; i < count; i++)
        same &= values[i] == first + step * (float)i;
    tdict_tensor_release(copy);
    return same;
}

tdict_stateful *stateful(tdict_tensor *tensor)
{
    ck_assert_int_lt(tensor_count, MAX_TENSORS);
    OK(tdict_stateful_new(ledger, tensor, &tensors[tensor_count]));
    tdict_tensor_release(tensor);
    return tensors[tensor_count++];
}

tdict_stateful *sized(tdict_device device, int64_t bytes, float first)
{
    return stateful(ramp(device, TDICT_SHAPE(bytes / 4), first, 1));
}

tdict_tensor *strided(tdict_tensor *base, tdict_shape shape, tdict_shape strides)
{
    tdict_array array = *tdict_tensor_array(base);
    array.rank = shape.rank;
    memcpy(array.shape, shape.dims, (size_t)shape.rank * sizeof *shape.dims);
    memcpy(array.strides, strides.dims, (size_t)shape.rank * sizeof *shape.dims);
    tdict_tensor *view;
    OK(tdict_tensor_view(base, &array, &view));
    tdict_tensor_release(base);
    return view;
}

static TCase *add_ledger_case(Suite *suite, const char *name)
{
    TCase *tests = add_kinds_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, release_ledger);
    return tests;
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("stateful");
    TCase *in_ram = add_ledger_case(suite, "ram"), *on_gpu = add_ledger_case(suite, "gpu");
    add_scenarios(in_ram, on_gpu);
    add_behaviours(in_ram, on_gpu);
    return suite;
}
