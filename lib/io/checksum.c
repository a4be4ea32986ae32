/* The CRC-32 of a leaf's elements, in row-major order. */
#include "base/crc32.h"
#include "dict/core/lookup.h"
#include "io/sink.h"

typedef struct checksum_sink {
    tdi_sink sink;
    uint32_t crc;
} checksum_sink;

static tdict_status add_to_checksum(tdi_sink *sink, const char *data, int64_t size,
                                    int64_t row_bytes)
{
    (void)row_bytes;
    checksum_sink *self = (checksum_sink *)sink;
    self->crc = tdi_crc32(self->crc, data, (size_t)size);
    return TDICT_OK;
}

static tdict_status checksum_leaf(void *sink, const tdi_cursor *at, const tdi_entry *entry,
                                  const tdi_stack_position *stack_position)
{
    if (stack_position)
        return tdi_fail(TDICT_E_NO_VIEW, "the leaf is spread over the members of a lazy stack");
    tdi_leaf leaf;
    TDI_TRY(tdi_visited_leaf(at, entry, TDICT_LEAF, &leaf));
    return tdi_put_leaf(sink, &leaf);
}

tdict_status tdict_checksum(const tdict *td, tdict_key key, uint32_t *out)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(out);
    checksum_sink self = {.sink.put = add_to_checksum};
    TDI_TRY(tdi_visit(td, NULL, key, checksum_leaf, &self));
    *out = self.crc;
    return TDICT_OK;
}
