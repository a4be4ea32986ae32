#include "io/codec/deflate.h"

#define ZLIB_CONST
#include <zlib.h>

/* zlib counts in 32 bits. Level 1 is several times faster than the default, and on tensors about as
 * good. */
enum { STEP_BYTES = 1 << 30, OUTPUT_BYTES = 64 << 10, LEVEL = 1, MEMORY_LEVEL = 8 };

struct tdi_deflater {
    z_stream stream;
    char output[];
};

void tdi_deflater_free(tdi_deflater **self)
{
    if (*self)
        deflateEnd(&(*self)->stream);
    free(*self);
}

tdict_status tdi_deflater_new(tdi_deflater **out)
{
    tdi_deflater *self = *out = calloc(1, sizeof *self + OUTPUT_BYTES);
    if (!self)
        return tdi_no_memory();
    if (deflateInit2(&self->stream, LEVEL, Z_DEFLATED, -MAX_WBITS, MEMORY_LEVEL,
                     Z_DEFAULT_STRATEGY))
        return tdi_no_memory();
    return TDICT_OK;
}

tdict_status tdi_deflate(tdi_deflater *self, const char *data, int64_t size, tdi_sink *out)
{
    z_stream *stream = &self->stream;
    stream->next_in = (const Bytef *)data;
    do {
        uInt offered = stream->avail_in = (uInt)TDI_MIN(size, STEP_BYTES);
        stream->next_out = (Bytef *)self->output;
        stream->avail_out = OUTPUT_BYTES;
        deflate(stream, data ? Z_NO_FLUSH : Z_FINISH);
        size -= offered - stream->avail_in;
        TDI_TRY(tdi_put(out, self->output, OUTPUT_BYTES - stream->avail_out));
    } while (size || !stream->avail_out);
    if (!data)
        deflateReset(stream);
    return TDICT_OK;
}
