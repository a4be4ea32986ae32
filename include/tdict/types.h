/** @file
 * Plain values: dtypes, shapes, keys, scalars and arrays. None of them owns anything.
 *
 * The literal macros (TDICT_KEY, TDICT_SHAPE, ...) point at unnamed objects, which last until the
 * end of the enclosing block, in C++ as in C. They evaluate each argument once.
 */
#ifndef TDICT_TYPES_H
#define TDICT_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <tdict/status.h>

#define TDICT_MAX_RANK 16           /**< Dims of a leaf, batch dims included. */
#define TDICT_MAX_DEPTH 64          /**< Levels of dicts and lazy stacks inside each other. */
#define TDICT_MAX_KEY_BYTES 4096    /**< Bytes in one part of a key, or in a dim name. */
#define TDICT_MAX_ENTRIES (1 << 20) /**< Entries in one level of a dict; members of a stack. */

/* The library exports these functions too, for languages that cannot read a header. */
#ifndef TDICT_INLINE_
#define TDICT_INLINE_ static inline
#endif

TDICT_BEGIN_DECLS
/** For the literal macros in C++: make a copy of a temporary, so that the value outlives its
 *  statement. */
TDICT_API const void *tdict_keep_literal_(const void *temporary, size_t bytes, bool by_value);
TDICT_END_DECLS

/* clang-format off */
#ifdef __cplusplus
extern "C++" {
#include <array>
#include <type_traits>
#define TDICT_VALUE_(type, ...) (type{__VA_ARGS__})
#define TDICT_LIST_(type, ...) (tdict_list_<type>({__VA_ARGS__}))
#define TDICT_COUNT_(type, ...) sizeof(tdict_count_<type>({__VA_ARGS__}))
#define TDICT_RANK_(...) int(sizeof(tdict_rank_(__VA_ARGS__)) - 1)
#define TDICT_DIMS_(...) (tdict_dims_(__VA_ARGS__))
#define TDICT_OPTS_(type, ...) TDICT_LIST_(type, type{.struct_size = sizeof(type), __VA_ARGS__})
/* Always inlined, since the library tells literals apart by where it is called from. */
template <typename T, size_t N>
inline __attribute__((always_inline)) const T *tdict_list_(T (&&items)[N])
{
    const bool is_shape_or_key = std::is_scalar<T>::value;
    return static_cast<const T *>(tdict_keep_literal_(items, sizeof items, is_shape_or_key));
}
template <typename... T> inline __attribute__((always_inline)) const int64_t *tdict_dims_(T... dims)
{
    return tdict_list_<int64_t>({static_cast<int64_t>(dims)...});
}
inline const int64_t *tdict_dims_() { return nullptr; }
template <typename... T> char (&tdict_rank_(T... dims))[sizeof...(T) + 1];
template <typename T, size_t N> char (&tdict_count_(const T (&items)[N]))[N];
}
#else
#define TDICT_VALUE_(type, ...) ((type){__VA_ARGS__})
#define TDICT_LIST_(type, ...) ((type const[]){__VA_ARGS__})
#define TDICT_COUNT_(type, ...) (sizeof((type const[]){__VA_ARGS__}) / sizeof(type))
#define TDICT_RANK_(...) (int)TDICT_COUNT_(int64_t, __VA_ARGS__)
#define TDICT_DIMS_(...) TDICT_LIST_(int64_t, __VA_ARGS__)
#define TDICT_OPTS_(type, ...) (&(const type){.struct_size = sizeof(type), __VA_ARGS__})
#endif
/* clang-format on */

TDICT_BEGIN_DECLS

/** A dense dict, a sub-dict or a lazy stack. Every call accepts all three. */
typedef struct tdict tdict;

/** Element types. The values are stored in files. Float8 and float4 are storage only: they are
 *  copied, zeroed and compared bit for bit, and never converted. */
typedef enum tdict_dtype {
    TDICT_BOOL = 1,
    TDICT_UINT8 = 2,
    TDICT_UINT16 = 3,
    TDICT_UINT32 = 4,
    TDICT_UINT64 = 5,
    TDICT_INT8 = 6,
    TDICT_INT16 = 7,
    TDICT_INT32 = 8,
    TDICT_INT64 = 9,
    TDICT_FLOAT16 = 10,
    TDICT_BFLOAT16 = 11,
    TDICT_FLOAT32 = 12,
    TDICT_FLOAT64 = 13,
    TDICT_COMPLEX32 = 14,
    TDICT_COMPLEX64 = 15,
    TDICT_COMPLEX128 = 16,
    TDICT_FLOAT8_E4M3FN = 17,
    TDICT_FLOAT8_E4M3FNUZ = 18,
    TDICT_FLOAT8_E5M2 = 19,
    TDICT_FLOAT8_E5M2FNUZ = 20,
    TDICT_FLOAT8_E8M0FNU = 21,
    TDICT_FLOAT4_E2M1FN_X2 = 22 /**< An element is one byte, which holds two values. */
} tdict_dtype;

/** Bytes in one element; 0 if @p dtype is not a dtype. */
TDICT_API size_t tdict_dtype_size(tdict_dtype dtype);

/** PyTorch's name without its prefix, such as "float32"; "invalid" if @p dtype is not a dtype. */
TDICT_API const char *tdict_dtype_name(tdict_dtype dtype);

/** The reverse of tdict_dtype_name(). */
TDICT_API tdict_status tdict_dtype_from_name(const char *name, tdict_dtype *out);

typedef enum tdict_device_type {
    TDICT_CPU = 0,
    TDICT_CUDA = 1, /**< A GPU's memory, which the host must not touch. */
    TDICT_RAM = 2   /**< Host memory under a budget of its own: the fast tier without a GPU. */
} tdict_device_type;

/** Where a leaf's bytes are. All zeros is the CPU. */
typedef struct tdict_device {
    tdict_device_type type;
    int32_t index;
} tdict_device;

#define TDICT_CPU_DEVICE TDICT_VALUE_(tdict_device, TDICT_CPU, 0)
#define TDICT_RAM_DEVICE TDICT_VALUE_(tdict_device, TDICT_RAM, 0)
#define TDICT_CUDA_DEVICE(index) TDICT_VALUE_(tdict_device, TDICT_CUDA, (int32_t)(index))

/** A list of lengths: `TDICT_SHAPE(4, 3)`. */
typedef struct tdict_shape {
    int rank;
    const int64_t *dims;
} tdict_shape;

#define TDICT_SHAPE(...)                                                                           \
    TDICT_VALUE_(tdict_shape, TDICT_RANK_(__VA_ARGS__), TDICT_DIMS_(__VA_ARGS__))
/** The shape of rank 0. */
#define TDICT_NO_DIMS TDICT_VALUE_(tdict_shape, 0, NULL)

/** A path of UTF-8 strings: `TDICT_KEY("next", "obs")`. No character is special. */
typedef struct tdict_key {
    size_t count;
    const char *const *parts;
    const size_t *lengths; /**< Bytes in each part; NULL if the parts end at their first NUL. */
} tdict_key;

#define TDICT_KEY(...)                                                                             \
    TDICT_VALUE_(tdict_key, TDICT_COUNT_(const char *, __VA_ARGS__),                               \
                 TDICT_LIST_(const char *, __VA_ARGS__), NULL)
/** The empty path. Where a call allows it, it names the dict itself. */
#define TDICT_ROOT TDICT_VALUE_(tdict_key, 0, NULL, NULL)

/** A number, held exactly. Make one with tdict_int(), tdict_real() and so on. */
typedef struct tdict_scalar {
    tdict_dtype dtype; /**< TDICT_INT64, TDICT_UINT64, TDICT_FLOAT64 or TDICT_COMPLEX128. */
    union {
        int64_t i;
        uint64_t u;
        double f[2];
    } as;
} tdict_scalar;

TDICT_INLINE_ tdict_scalar tdict_int(int64_t value)
{
    tdict_scalar scalar = {TDICT_INT64, {value}};
    return scalar;
}

TDICT_INLINE_ tdict_scalar tdict_uint(uint64_t value)
{
    tdict_scalar scalar = {TDICT_UINT64, {0}};
    scalar.as.u = value;
    return scalar;
}

TDICT_INLINE_ tdict_scalar tdict_complex(double real, double imaginary)
{
    tdict_scalar scalar = {TDICT_COMPLEX128, {0}};
    scalar.as.f[0] = real;
    scalar.as.f[1] = imaginary;
    return scalar;
}

TDICT_INLINE_ tdict_scalar tdict_real(double value)
{
    tdict_scalar scalar = tdict_complex(value, 0);
    scalar.dtype = TDICT_FLOAT64;
    return scalar;
}

/** Each call and struct says which of these it takes, and refuses the others. */
enum {
    TDICT_SKIP_MISSING = 1 << 0, /**< Pass over a key that the other side lacks. */
    /** Add a missing key first, as full-size zeros, like `td[i] = src`. */
    TDICT_ADD_MISSING = 1 << 1,
    TDICT_INCLUDE_NESTED = 1 << 2, /**< Every depth; a nested dict comes after its contents. */
    TDICT_LEAVES_ONLY = 1 << 3,    /**< Leave out nested dicts and non-tensor entries. */
    TDICT_REPLACE = 1 << 4,        /**< Replace what is there, rather than TDICT_E_EXISTS. */
    TDICT_NO_REPLACE = 1 << 5,     /**< TDICT_E_EXISTS, from calls that replace by default. */
    /** Reserve no disk space for a file's zeros. A write that finds the disk full is SIGBUS. A
     *  segment without a name takes its memory as it is used, like the heap. */
    TDICT_SPARSE = 1 << 6,
    TDICT_NO_WRITE = 1 << 7,   /**< An array, or a cache's slots, will only be read. */
    TDICT_NO_SHUFFLE = 1 << 8, /**< Take the rows in order. */
    TDICT_DROP_LAST = 1 << 9,  /**< Leave out an epoch's last batch if it is short. */
    /** Leave out entries that are Python pickles, rather than refuse the file. */
    TDICT_SKIP_PICKLES = 1 << 10,
    TDICT_VERIFY = 1 << 11, /**< Read all of a file's data that has checksums, and check them. */
    /** Decompress nothing while opening: a snapshot's leaves can then be described but not used.
     *  When saving a directory, reserve the leaves' files and leave them as zeros. */
    TDICT_STRUCTURE_ONLY = 1 << 12,
    TDICT_DEFLATE = 1 << 13, /**< Compress the members of an archive; they cannot then be mapped. */
    /** Save a lazy stack along dim 0 as one dict, with nested tensors for its ragged leaves. */
    TDICT_AS_RAGGED = 1 << 14,
    /** Copy, on first use, leaves that the file does not align to the size of their elements. */
    TDICT_ALIGN = 1 << 15,
    /** Bind a key that the destination lacks to the source's entry, as tdict_update() does. */
    TDICT_BIND_MISSING = 1 << 16,
    /** Through an index array or mask, a cast that would change a value is TDICT_E_DTYPE, unless it
     *  only rounds a float. For the writes of binding.h. */
    TDICT_SAFE_CAST = 1 << 17,
    /** The caller will open the saved file in place of the dict, so the save may replace a file
     *  that the dict has mapped to write. */
    TDICT_WILL_REOPEN = 1 << 18,
    TDICT_NO_OVERLAP = 1 << 19, /**< No source shares memory with a destination. */
    TDICT_BY_ID = 1 << 20       /**< A replay buffer's rows are named by id, not by position. */
};

/** A description of strided memory. */
typedef struct tdict_array {
    void *data; /**< The element at index 0, ..., 0. */
    tdict_dtype dtype;
    tdict_device device;
    uint32_t flags; /**< 0 or TDICT_NO_WRITE. */
    int rank;
    int64_t shape[TDICT_MAX_RANK];
    int64_t strides[TDICT_MAX_RANK]; /**< In elements. Zero and negative ones are allowed. */
} tdict_array;

/** Describe row-major memory. A bad dtype or shape is reported by the call that the result is
 *  passed to. */
TDICT_API tdict_array tdict_array_of(const void *data, tdict_dtype dtype, tdict_shape shape);

/** A pointer to such a description: `TDICT_ARRAY(values, TDICT_FLOAT32, TDICT_SHAPE(4, 3))`. */
#define TDICT_ARRAY(data, dtype, shape) TDICT_LIST_(tdict_array, tdict_array_of(data, dtype, shape))

/** A pointer to options with `struct_size` filled in, for C and C++20:
 *  `TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE)`. In every options struct zero means
 *  the default, and a NULL pointer means all defaults. The exception is tdict_optimizer_opts, which
 *  must start from tdict_optimizer_defaults(). */
#define TDICT_OPTS(type, ...) TDICT_OPTS_(type, __VA_ARGS__)

/** Free a string that the library returned. NULL is fine. */
TDICT_API void tdict_string_free(char *text);

TDICT_END_DECLS

#endif
