/* The layout of an arena in a segment or native file. docs/reference/native-format.md is the
 * specification. */
#ifndef TDI_DICT_ARENA_FORMAT_H
#define TDI_DICT_ARENA_FORMAT_H

#include "base/buffer.h"
#include "dict/core/handle.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the native format is little-endian, and is mapped without conversion"
#endif

/* An arena gets the earliest version that has all it uses, so that more releases can open it. */
enum { TDI_VERSION_OF_OVERFLOW = 2, TDI_VERSION_OF_SLOTS = 3, TDI_VERSION_OF_ATTRIBUTES = 4 };
enum { TDI_FORMAT_VERSION = 4 };
enum { TDI_RECORD_ALIGNMENT = 8, TDI_ROLE_BOARD = 1, TDI_ROLE_QUEUE = 2 };

/* Far beyond a million long keys, and yet little enough to copy before it is checked. */
#define TDI_MAX_TREE_BYTES ((uint64_t)1 << 29)

typedef struct tdi_header {
    char magic[TDI_MAGIC_BYTES];
    uint32_t version;
    uint32_t checksum; /* of the header, with this field as 0, and the tree */
    uint64_t tree_bytes;
    uint64_t data_offset;
    uint64_t total_bytes;
    uint64_t role;       /* 0, or a TDI_ROLE_ in a segment that holds something other than a dict */
    uint64_t slot_bytes; /* of the slots at the end, which may be holes */
    uint64_t reserved;
} tdi_header;

typedef enum tdi_record_kind {
    TDI_RECORD_DICT = 1,
    TDI_RECORD_STACK = 2,
    TDI_RECORD_LEAF = 3,
    TDI_RECORD_TEXT = 4
} tdi_record_kind;

enum {
    TDI_RECORD_NAMED = 1,
    TDI_RECORD_PER_ELEMENT = 2,
    TDI_RECORD_OVERFLOWS = 4,
    TDI_RECORD_SLOTS = 8,
    TDI_RECORD_CLASS = 16,
    TDI_RECORD_METADATA = 32,
    TDI_RECORD_UNBATCHED = 64,
    TDI_ATTRIBUTE_FLAGS = TDI_RECORD_CLASS | TDI_RECORD_METADATA | TDI_RECORD_UNBATCHED
};

/* Followed by `rank` lengths, the key, and whatever its flags call for. */
typedef struct tdi_record {
    uint8_t kind, dtype, rank, flags;
    uint32_t key_bytes;
    union {
        uint64_t count;  /* records directly under a dict or stack */
        uint64_t offset; /* of the data, from data_offset */
    };
    union {
        uint64_t stack_dim;
        uint64_t cell_bytes;
    };
} tdi_record;

typedef struct tdi_overflow_record {
    union {
        uint64_t bytes;
        uint64_t slots; /* their offset from data_offset */
    };
    uint64_t longest;
} tdi_overflow_record;

static inline bool tdi_is_known_version(uint32_t version)
{
    return version >= 1 && version <= TDI_FORMAT_VERSION;
}

static inline uint64_t tdi_slot_bytes(const tdi_header *header)
{
    return header->version >= TDI_VERSION_OF_SLOTS ? header->slot_bytes : 0;
}

/* The length that stands before a dim name, when there is no name. */
#define TDI_UNNAMED UINT64_MAX

_Static_assert(sizeof(tdi_header) == 64 && sizeof(tdi_record) == 24, "the format is fixed");

/* Append the key tree of a skeleton that has been laid out, and raise `*version` if it needs
 * that. */
tdict_status tdi_tree_encode(const tdict *skeleton, tdi_buffer *tree, uint32_t *version);

/* Whether attaching to `arena` would give `td`. */
tdict_status tdi_tree_matches(const tdict *td, const tdi_storage *arena, bool *matches);

uint32_t tdi_header_checksum(tdi_header header, const void *tree);

/* The two steps of tdi_arena_open(), for an arena whose bytes are not mapped. `get_cells` may be
 * NULL; otherwise it is called with the arena to fetch the cells of each non-tensor entry. */
tdict_status tdi_header_check(const tdi_header *header, int64_t arena_bytes);
typedef tdict_status tdi_get_bytes_fn(void *arena, int64_t offset, int64_t size, tdi_storage **out);
tdict_status tdi_tree_decode(const tdi_header *header, const char *tree, tdi_storage *arena,
                             tdi_get_bytes_fn *get_cells, tdict **out);

/* NULL unless the mapping is a native file or a segment. */
const tdi_header *tdi_header_in(const tdi_storage *file);

/* The locked dict that an arena describes. Nothing in the arena is trusted. */
tdict_status tdi_arena_open(tdi_storage *arena, tdict **out);

#endif
