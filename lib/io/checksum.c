#include "base/crc32.h"
#include "dict/core/lookup.h"
#include "io/sink.h"

typedef struct summer {
    tdi_sink sink;
    uint32_t crc;
} summer;

static tdict_status add_to_sum(tdi_sink *sink, const char *data, int64_t size, int64_t row_bytes)
{
    (void)row_bytes;
    summer *self = (summer *)sink;
    self->crc = tdi_crc32(self->crc, data, (size_t)size);
    return TDICT_OK;
}

static tdict_status sum_leaf(void *sink, const tdi_cursor *at, const tdi_entry *entry,
                             const tdi_stack_position *cuts)
{
    if (cuts)
        return tdi_fail(TDICT_E_NO_VIEW, "the leaf is spread over the members of a lazy stack");
    tdi_leaf leaf;
    TDI_TRY(tdi_visited_leaf(at, entry, TDICT_LEAF, &leaf));
    return tdi_put_leaf(sink, &leaf);
}

tdict_status tdict_checksum(const tdict *td, tdict_key key, uint32_t *out)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(out);
    summer self = {.sink.put = add_to_sum};
    TDI_TRY(tdi_visit(td, NULL, key, sum_leaf, &self));
    *out = self.crc;
    return TDICT_OK;
}
