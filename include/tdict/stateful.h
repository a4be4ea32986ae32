/** @file
 * Stateful tensors: payloads with a label that says whether they may be moved off a device, and the
 * ledger, an offloading manager that counts them and moves them to fit the device's capacity.
 *
 * A ledger moves payloads between a fast tier and a slow one: a GPU and pinned memory, or
 * TDICT_RAM_DEVICE and files. One thread at a time may use it and its tensors.
 *
 * Payloads of one ledger whose memory overlaps are tied: they move together, keep their strides,
 * and count once. If a writable payload shares its memory with anything else, such as a dict or
 * another handle, moving it is TDICT_E_STATE, since the two would stop sharing. Memory from
 * tdict_tensor_wrap() is given back to its owner by the first move.
 *
 * A payload that is a dict's leaf follows when the dict is shared, mapped, pinned or grown. If it
 * cannot follow, as when the dict moves to another device, then writing, moving or placing the
 * payload is TDICT_E_STATE.
 */
#ifndef TDICT_STATEFUL_H
#define TDICT_STATEFUL_H

#include <tdict/memory.h>

TDICT_BEGIN_DECLS

typedef enum tdict_state {
    TDICT_STATE_FREE = 0, /**< Exactly when there is no payload. */
    TDICT_STATE_HOLD = 1, /**< Idle. The three HOLD states may be evicted. */
    TDICT_STATE_HOLD_AFTER_FWD = 2,
    TDICT_STATE_HOLD_AFTER_BWD = 3,
    TDICT_STATE_COMPUTE = 4, /**< In use, and wanted on the device. */
    TDICT_STATE_ANY = -1     /**< For the ledger's totals. */
} tdict_state;

typedef struct tdict_ledger tdict_ledger;
typedef struct tdict_stateful tdict_stateful;

/** @name The ledger
 *  @{ */

typedef struct tdict_ledger_opts {
    uint32_t struct_size;
    /** Where payloads go when they leave the device: TDICT_PINNED, or TDICT_FILE for an unnamed
     *  file each. 0 is TDICT_PINNED for a GPU, and TDICT_FILE for TDICT_RAM_DEVICE. */
    tdict_backing slow_tier;
} tdict_ledger_opts;

/** A ledger with no tensors.
 *  @param device  The fast tier, such as tdict_fast_device(); not the CPU. */
TDICT_API tdict_status tdict_ledger_new(tdict_device device, const tdict_ledger_opts *opts,
                                        tdict_ledger **out);

/** Drop @p ledger, which lasts until its tensors have been released too. NULL is fine. */
TDICT_API void tdict_ledger_release(tdict_ledger *ledger);

/** Its fast tier. */
TDICT_API tdict_device tdict_ledger_device(const tdict_ledger *ledger);

/** How many of its tensors are in @p state. */
TDICT_API int64_t tdict_ledger_count(const tdict_ledger *ledger, tdict_state state);

/** The bytes of the elements of its tensors that are on @p device and in @p state. Tied
 *  ones count as the bytes that they span, if any of them is in that state. */
TDICT_API int64_t tdict_ledger_bytes(const tdict_ledger *ledger, tdict_device device,
                                     tdict_state state);

/** One step of a pass: bring every TDICT_STATE_COMPUTE tensor to the device, evicting held ones to
 *  stay within an allowance.
 *
 *  The first pass records which tensors each step uses, and the step's *other use*: the memory on
 *  the device, until the next step, that is not a payload. In this pass the payloads may take 20%
 *  of the capacity, and the least recently used tensor is evicted. One ledger at a time should be
 *  in its first pass on a device.
 *
 *  In later passes the payloads may take 90% of the capacity, less the step's recorded other use,
 *  and the tensor whose next use is farthest off is evicted. If a pass runs longer than the
 *  recorded one, the extra steps assume the largest other use that was recorded.
 *
 *  A payload stays on the device if something else refers to its memory, or if the caller owns that
 *  memory, since evicting it would free nothing.
 *
 *  @return TDICT_E_NO_MEMORY, with nothing moved, if evicting would free too little; likewise
 *          TDICT_E_STATE if a payload refuses to move. If a move itself fails, the earlier ones
 *          stand, and every value and state is kept. A call that fails is not a step. */
TDICT_API tdict_status tdict_ledger_place(tdict_ledger *ledger);

/** In the first pass, say that other libraries took up to @p bytes of the device in this step. This
 *  library's own allocations are counted automatically. In later passes it does nothing. */
TDICT_API tdict_status tdict_ledger_note_other_use(tdict_ledger *ledger, int64_t bytes);

/** The next step is the first of a new pass. */
TDICT_API tdict_status tdict_ledger_end_pass(tdict_ledger *ledger);

/** @}
 *  @name Stateful tensors
 *  Calls that need a payload give TDICT_E_STATE for a TDICT_STATE_FREE tensor.
 *  @{ */

/** A stateful tensor that @p ledger counts.
 *  @param payload  Its memory is shared, not copied, and the state is TDICT_STATE_HOLD. NULL gives
 *                  a TDICT_STATE_FREE tensor. */
TDICT_API tdict_status tdict_stateful_new(tdict_ledger *ledger, const tdict_tensor *payload,
                                          tdict_stateful **out);

/** Drop @p tensor. NULL is fine. */
TDICT_API void tdict_stateful_release(tdict_stateful *tensor);

/** Its present state. */
TDICT_API tdict_state tdict_stateful_state(const tdict_stateful *tensor);

/** Change the state. TDICT_STATE_FREE drops the payload, and a tensor leaves that state only by
 *  being given a new payload. */
TDICT_API tdict_status tdict_stateful_set_state(tdict_stateful *tensor, tdict_state state);

/** The payload, borrowed until it moves or is dropped; NULL if there is none. It may be passed to
 *  tdict_tensor_usage(), tdict_tensor_clone() and tdict_set(), or be the target of a move. The
 *  payload is not moved while anything else shares its memory. */
TDICT_API const tdict_tensor *tdict_stateful_payload(const tdict_stateful *tensor);

/** Swap in another payload. TDICT_STATE_FREE becomes TDICT_STATE_HOLD, and other states stay. */
TDICT_API tdict_status tdict_stateful_reset_payload(tdict_stateful *tensor,
                                                    const tdict_tensor *payload);

/** Overwrite the payload's values, in row-major order. @p values has the same number of elements,
 *  in any shape and dtype. */
TDICT_API tdict_status tdict_stateful_copy_payload_(tdict_stateful *tensor,
                                                    const tdict_array *values);

/** Hand the payload, uncopied, to a TDICT_STATE_FREE tensor, which becomes TDICT_STATE_HOLD. */
TDICT_API tdict_status tdict_stateful_relay(tdict_stateful *giver, tdict_stateful *taker);

/** tdict_tensor_move_(), keeping the state. If @p device is the CPU, the payload goes to the
 *  ledger's slow tier. */
TDICT_API tdict_status tdict_stateful_move_(tdict_stateful *tensor, tdict_device device);

/** tdict_tensor_move_into_(), after which @p source is TDICT_STATE_FREE. */
TDICT_API tdict_status tdict_stateful_move_into_(tdict_stateful *source,
                                                 const tdict_tensor *target);

/** @} */

TDICT_END_DECLS

#endif
