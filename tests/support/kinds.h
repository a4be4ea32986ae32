/* The same content as every kind of dict on every backing, and short ways to say what a dict holds.
 * Whatever these return lasts until the end of the test. */
#ifndef TESTS_SUPPORT_KINDS_H
#define TESTS_SUPPORT_KINDS_H

#include "support.h"

/* add_case(), for tests that use this header. */
TCase *add_kinds_case(Suite *suite, const char *name);

/* Dense, sub-dict and lazy stack, each on the heap, in shm and in a file. */
enum { VARIANTS = 9 };
#define add_variant_test(tests, test) tcase_add_loop_test(tests, test, 0, VARIANTS)
tdict_kind kind_of_variant(int variant);
tdict_backing backing_of_variant(int variant);

/* An unlocked copy of `content`. The sub-dict takes its parent's rows backwards, through a list;
 * the stack is along dim 0. `owner`, unless NULL, receives the sub-dict's parent, or else the
 * result. */
tdict *as_variant(const tdict *content, int variant, tdict **owner);

/* Batch size [3, 2]. A is float32 [3, 2] holding 0..5; N_B is int64 [3, 2, 2] holding 10..21. */
#define A TDICT_KEY("a")
#define N TDICT_KEY("n")
#define N_B TDICT_KEY("n", "b")
tdict *dense_sample(void);
tdict *sample(int variant);
#define ASSERT_IS_SAMPLE(td)                                                                       \
    ck_assert_str_eq(contents_text(td), "a: 0 1 2 3 4 5; n/b: 10 11 12 13 14 15 16 17 18 19 20 "   \
                                        "21")

/* A dict with one float32 leaf that counts up from `first`. */
tdict *ramp_dict(tdict_shape batch, tdict_key key, tdict_shape features, double first);

/* Call a function that has a handle for its last parameter, and give that handle. */
#define MADE(...) KEPT_(tdict, keep_dict, __COUNTER__, __VA_ARGS__)
#define PIECES(...) KEPT_(tdict_list, keep_list, __COUNTER__, __VA_ARGS__)
#define TENSOR(...) KEPT_(tdict_tensor, keep_tensor, __COUNTER__, __VA_ARGS__)
#define TEXT(...) KEPT_(char, keep_text, __COUNTER__, __VA_ARGS__)
#define PLAN(...) KEPT_(tdict_plan, keep_plan, __COUNTER__, __VA_ARGS__)
#define KEPT_(...) KEPT_AS_(__VA_ARGS__)
#define KEPT_AS_(type, keep, serial, function, ...)                                                \
    __extension__({                                                                                \
        __typeof__(type) *result##serial = NULL;                                                   \
        ck_assert_msg(function(__VA_ARGS__, &result##serial) == TDICT_OK, "%s: %s", #function,     \
                      tdict_last_error());                                                         \
        keep(result##serial);                                                                      \
    })
tdict *keep_dict(tdict *td);
tdict_list *keep_list(tdict_list *list);
tdict_tensor *keep_tensor(tdict_tensor *tensor);
char *keep_text(char *text);
tdict_plan *keep_plan(tdict_plan *plan);

/* FAILS() for such a function, which must also clear its result. */
#define REFUSED(status, words, function, ...)                                                      \
    do {                                                                                           \
        void *result_ = &result_;                                                                  \
        FAILS(function(__VA_ARGS__, (void *)&result_), status, words);                             \
        ck_assert_ptr_null(result_);                                                               \
    } while (0)

/* Literal arrays, and literal lists followed by their length. */
#define FLOATS(shape, ...) TDICT_ARRAY(TDICT_LIST_(float, __VA_ARGS__), TDICT_FLOAT32, shape)
#define INTS(shape, ...) TDICT_ARRAY(TDICT_LIST_(int64_t, __VA_ARGS__), TDICT_INT64, shape)
#define BOOLS(shape, ...) TDICT_ARRAY(TDICT_LIST_(bool, __VA_ARGS__), TDICT_BOOL, shape)
#define COUNTED(type, ...) TDICT_LIST_(type, __VA_ARGS__), TDICT_COUNT_(type, __VA_ARGS__)
#define DICTS(...) COUNTED(tdict *, __VA_ARGS__)
#define KEYS(...) COUNTED(tdict_key, __VA_ARGS__)
#define LIST(...) tdict_term_list(COUNTED(int64_t, __VA_ARGS__))
#define MASK(...) tdict_term_mask(COUNTED(bool, __VA_ARGS__))
#define NAMES(...) TDICT_LIST_(const char *, __VA_ARGS__)

/* clang-format off */
const char *batch_text(const tdict *td);                /* [3, 2] */
const char *names_text(const tdict *td);                /* time -, with a dash for no name */
const char *keys_text(const tdict *td, unsigned flags); /* a n/b n */
const char *entry_text(const tdict *td, tdict_key key); /* float32 [3, 2]; dict [3]; non-tensor [3] */
const char *leaf_text(const tdict *td, tdict_key key);  /* 0 1 2 */
const char *contents_text(const tdict *td);             /* a: 0 1; n/b: 2 3 */
/* clang-format on */

#define ASSERT_BATCH(td, text) ck_assert_str_eq(batch_text(td), text)
#define ASSERT_NAMES(td, text) ck_assert_str_eq(names_text(td), text)
#define ASSERT_KEYS(td, text) ck_assert_str_eq(keys_text(td, TDICT_INCLUDE_NESTED), text)
#define ASSERT_ENTRY(td, key, text) ck_assert_str_eq(entry_text(td, key), text)
#define ASSERT_CONTENTS(td, text) ck_assert_str_eq(contents_text(td), text)

/* The batch size, and the values of A. */
#define ASSERT_SHAPED(td, batch, values)                                                           \
    do {                                                                                           \
        const tdict *shaped_ = (td);                                                               \
        ASSERT_BATCH(shaped_, batch);                                                              \
        ck_assert_str_eq(leaf_text(shaped_, A), values);                                           \
    } while (0)

/* The memory at `data` starts with these values of `type`. */
#define ASSERT_ITEMS(data, type, ...)                                                              \
    for (size_t at_ = 0; at_ < TDICT_COUNT_(type, __VA_ARGS__); at_++)                             \
    ck_assert_msg(((type const *)(data))[at_] == TDICT_LIST_(type, __VA_ARGS__)[at_],              \
                  "item %zu differs", at_)

void *address_of(const tdict *td, tdict_key key);

#endif
