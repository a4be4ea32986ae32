/* What the parts of test_stateful share: one ledger on the fast tier, and its tensors. */
#ifndef TESTS_TRAIN_STATEFUL_STATEFUL_H
#define TESTS_TRAIN_STATEFUL_STATEFUL_H

#include "support/gpu.h"
#include "support/kinds.h"

#define CPU TDICT_CPU_DEVICE

enum { KIB = 1024, MIB = KIB * KIB, MAX_TENSORS = 64 };

extern tdict_device fast;
extern tdict_ledger *ledger;
extern tdict_stateful *tensors[MAX_TENSORS];
extern int tensor_count;

void add_scenarios(TCase *in_ram, TCase *on_gpu);
void add_behaviours(TCase *in_ram, TCase *on_gpu);

void release_ledger(void);

/* A capacity of 0 is all that the device has. */
void start_ledger(int64_t capacity);
void choose_tier(bool gpu);

/* Float32 that counts up from `first` by `step`, for the caller to release. */
tdict_tensor *ramp(tdict_device device, tdict_shape shape, float first, float step);
bool is_ramp(const tdict_tensor *tensor, float first, float step);

/* Takes over the reference to `tensor`, which may be NULL. */
tdict_stateful *stateful(tdict_tensor *tensor);
tdict_stateful *sized(tdict_device device, int64_t bytes, float first);

/* A view of `base`, whose reference it takes over. */
tdict_tensor *strided(tdict_tensor *base, tdict_shape shape, tdict_shape strides);

#define PAYLOAD tdict_stateful_payload
#define DATA(tensor) (tdict_tensor_array(tensor)->data)
#define ASSERT_STATE(tensor, state) ck_assert_int_eq(tdict_stateful_state(tensor), state)
#define ASSERT_BYTES(device, state, bytes)                                                         \
    ck_assert_int_eq(tdict_ledger_bytes(ledger, device, state), bytes)
#define ASSERT_USAGE(tensor, on_device, on_host)                                                   \
    do {                                                                                           \
        ck_assert_int_eq(tdict_tensor_usage(tensor).device, on_device);                            \
        ck_assert_int_eq(tdict_tensor_usage(tensor).host, on_host);                                \
    } while (0)

#endif
