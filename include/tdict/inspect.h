/** @file
 * Listing, describing, comparing and printing.
 */
#ifndef TDICT_INSPECT_H
#define TDICT_INSPECT_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

typedef enum tdict_kind { TDICT_DENSE = 1, TDICT_SUB_DICT = 2, TDICT_LAZY_STACK = 3 } tdict_kind;

/** Whether it is dense, a sub-dict or a lazy stack. */
TDICT_API tdict_kind tdict_kind_of(const tdict *td);

typedef enum tdict_entry_kind {
    TDICT_LEAF = 1,
    TDICT_NESTED = 2,
    TDICT_NON_TENSOR = 3
} tdict_entry_kind;

typedef struct tdict_entry_info {
    tdict_entry_kind kind;
    tdict_dtype dtype;   /**< Of a leaf; promoted over a lazy stack's members. Otherwise 0. */
    tdict_device device; /**< Of a leaf. */
    bool per_element;    /**< A non-tensor entry with a value for each element of the batch. */
    int rank;
    int64_t shape[TDICT_MAX_RANK]; /**< A nested dict's is its batch size. -1 where ragged. */
    uint64_t reserved[4];          /**< Zeros: room for later releases. */
} tdict_entry_info;

/** Describe an entry without touching its data. */
TDICT_API tdict_status tdict_describe(const tdict *td, tdict_key key, tdict_entry_info *out);

/** Whether the entry exists; in a lazy stack, whether every member has it. */
TDICT_API bool tdict_contains(const tdict *td, tdict_key key);

/** The bytes that the leaves' elements would take if packed, counting every member of lazy
 *  stacks. */
TDICT_API int64_t tdict_bytes(const tdict *td);

/** Whether there is a non-tensor entry at any depth, in any member. */
TDICT_API bool tdict_has_non_tensors(const tdict *td);

typedef enum tdict_trait {
    TDICT_HAS_LAZY_STACK = 1, /**< It is one, contains one, or is a sub-dict of such a dict. */
    TDICT_HAS_SUB_DICT = 2,   /**< It is one, or contains one. */
    TDICT_HAS_UNBATCHED = 3,  /**< See tdict_set_unbatched(). */
    /** It has a leaf or non-tensor entry that is not inside a lazy stack. */
    TDICT_HAS_DENSE_VALUE = 4,
    /** It has writable memory that a forked child would not share. */
    TDICT_HAS_PRIVATE_MEMORY = 5,
    /** All of it is on one device other than the CPU, where new leaves go too. */
    TDICT_HAS_DEVICE = 6,
    /** It is or contains a dict with no device of its own: one that has no leaf or nested dict, and
     *  was never moved. Lazy stacks and sub-dicts are not searched. */
    TDICT_HAS_UNPLACED_DICT = 7
} tdict_trait;

/** Whether @p td has the trait, at any depth. It lists no keys and allocates nothing. */
TDICT_API bool tdict_has(const tdict *td, tdict_trait trait);

/** The number of keys at the top level, in constant time; -1 for a lazy stack or its sub-dict,
 *  where only tdict_keys() can tell. */
TDICT_API int64_t tdict_key_count(const tdict *td);

/** The last top-level key, valid until the structure changes; NULL unless tdict_key_count() is
 *  positive.
 *  @param length  Receives its length in bytes; may be NULL. */
TDICT_API const char *tdict_last_key(const tdict *td, size_t *length);

/** A snapshot of a dict's keys. It stays valid whatever happens to the dict. */
typedef struct tdict_key_list tdict_key_list;

/** List the keys, in order. A lazy stack lists those that all its members have.
 *  @param flags  TDICT_INCLUDE_NESTED, TDICT_LEAVES_ONLY, both or 0. */
TDICT_API tdict_status tdict_keys(const tdict *td, uint32_t flags, tdict_key_list **out);

/** The number of keys. */
TDICT_API size_t tdict_key_list_size(const tdict_key_list *list);

/** A key, valid as long as the list; TDICT_ROOT past the end. Its parts also end with a NUL. */
TDICT_API tdict_key tdict_key_list_at(const tdict_key_list *list, size_t position);

/** Drop @p list. NULL is fine. */
TDICT_API void tdict_key_list_release(tdict_key_list *list);

/** Whether both have the same batch size, keys (in any order), shapes and values. Leaves of
 *  different dtypes are compared by value, and NaN equals nothing. */
TDICT_API tdict_status tdict_equal(const tdict *a, const tdict *b, bool *out);

typedef struct tdict_tolerance {
    double rtol;
    double atol;
    bool equal_nan;
} tdict_tolerance;

/** tdict_equal() with `|a - b| <= atol + rtol * |b|` for values.
 *  @param tolerance  NULL for PyTorch's defaults: 1e-5, 1e-8 and false. */
TDICT_API tdict_status tdict_allclose(const tdict *a, const tdict *b,
                                      const tdict_tolerance *tolerance, bool *out);

/** zlib's CRC-32 of a leaf's elements, row-major and little-endian, in bounded memory. A leaf of a
 *  lazy stack is TDICT_E_NO_VIEW: call this on each member. */
TDICT_API tdict_status tdict_checksum(const tdict *td, tdict_key key, uint32_t *out);

/** The structure as an indented tree, for people to read. Free it with tdict_string_free(). */
TDICT_API tdict_status tdict_to_string(const tdict *td, char **out);

TDICT_END_DECLS

#endif
