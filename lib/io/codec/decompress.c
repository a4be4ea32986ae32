#include "io/codec/decompress.h"

#include <string.h>

#define ZLIB_CONST
#include <zlib.h>
#ifdef HAVE_BZIP2
#include <bzlib.h>
#endif
#ifdef HAVE_LZMA
#include <lzma.h>
#endif

/* zlib and libbz2 count in 32 bits. */
enum { STEP_BYTES = 1 << 30 };

#define damaged(cause) tdi_fail(TDICT_E_FORMAT, "the compressed data is damaged: %s", cause)

typedef struct codec {
    const char *name, *library;
    int64_t most_expansion;
    /* NULL if the build lacks the library. A step moves `in` and `out` on, as far as it can. */
    tdict_status (*begin)(tdi_decoder *self, int64_t wanted);
    tdict_status (*step)(tdi_decoder *self, unsigned available, unsigned room);
    void (*end)(tdi_decoder *self);
} codec;

struct tdi_decoder {
    const codec *codec;
    const char *start, *in, *end;
    char *out;
    bool finished;
    z_stream zlib;
#ifdef HAVE_BZIP2
    bz_stream bzip2;
#endif
#ifdef HAVE_LZMA
    lzma_stream lzma;
#endif
};

static tdict_status begin_deflate(tdi_decoder *self, int64_t wanted)
{
    (void)wanted;
    return inflateInit2(&self->zlib, -MAX_WBITS) == Z_OK ? TDICT_OK : tdi_no_memory();
}

static tdict_status step_deflate(tdi_decoder *self, unsigned available, unsigned room)
{
    z_stream *stream = &self->zlib;
    stream->next_in = (const Bytef *)self->in;
    stream->avail_in = available;
    stream->next_out = (Bytef *)self->out;
    stream->avail_out = room;
    int result = inflate(stream, Z_NO_FLUSH);
    self->in = (const char *)stream->next_in;
    self->out = (char *)stream->next_out;
    self->finished = result != Z_OK;
    if (result == Z_MEM_ERROR)
        return tdi_no_memory();
    return result == Z_DATA_ERROR ? damaged(stream->msg) : TDICT_OK;
}

static void end_deflate(tdi_decoder *self)
{
    inflateEnd(&self->zlib);
}

#ifdef HAVE_BZIP2

static tdict_status begin_bzip2(tdi_decoder *self, int64_t wanted)
{
    (void)wanted;
    return BZ2_bzDecompressInit(&self->bzip2, 0, 0) == BZ_OK ? TDICT_OK : tdi_no_memory();
}

static tdict_status step_bzip2(tdi_decoder *self, unsigned available, unsigned room)
{
    bz_stream *stream = &self->bzip2;
    stream->next_in = (char *)self->in;
    stream->avail_in = available;
    stream->next_out = self->out;
    stream->avail_out = room;
    int result = BZ2_bzDecompress(stream);
    self->in = stream->next_in;
    self->out = stream->next_out;
    self->finished = result != BZ_OK;
    if (result == BZ_MEM_ERROR)
        return tdi_no_memory();
    return result < 0 ? damaged("it is not valid bzip2") : TDICT_OK;
}

static void end_bzip2(tdi_decoder *self)
{
    BZ2_bzDecompressEnd(&self->bzip2);
}

#endif
#ifdef HAVE_LZMA

/* Zip puts the encoder's version, the size of the properties, and those before the stream. */
static tdict_status begin_lzma(tdi_decoder *self, int64_t wanted)
{
    enum { PROPERTIES_AT = 4, PROPERTIES_BYTES = 5, LARGEST_DICTIONARY = 256 << 20 };
    const uint8_t *head = (const uint8_t *)self->in;
    if (self->end - self->in < PROPERTIES_AT + PROPERTIES_BYTES ||
        (head[2] | head[3] << 8) != PROPERTIES_BYTES)
        return damaged("it has no LZMA properties");
    self->in += PROPERTIES_AT + PROPERTIES_BYTES;
    lzma_filter filters[] = {{.id = LZMA_FILTER_LZMA1}, {.id = LZMA_VLI_UNKNOWN}};
    lzma_ret result = lzma_properties_decode(filters, NULL, head + PROPERTIES_AT, PROPERTIES_BYTES);
    TDI_AUTO_FREE lzma_options_lzma *options = filters[0].options;
    if (result == LZMA_OK) {
        /* No match reaches back further than the data is long. */
        options->dict_size = (uint32_t)TDI_MIN((int64_t)options->dict_size, wanted);
        if (options->dict_size > LARGEST_DICTIONARY)
            return tdi_fail(TDICT_E_LIMIT, "its LZMA dictionary is over the limit of %d MiB",
                            LARGEST_DICTIONARY >> 20);
        result = lzma_raw_decoder(&self->lzma, filters);
    }
    if (result == LZMA_MEM_ERROR)
        return tdi_no_memory();
    return result == LZMA_OK ? TDICT_OK : damaged("its LZMA properties are not valid");
}

static tdict_status step_lzma(tdi_decoder *self, unsigned available, unsigned room)
{
    lzma_stream *stream = &self->lzma;
    stream->next_in = (const uint8_t *)self->in;
    stream->avail_in = available;
    stream->next_out = (uint8_t *)self->out;
    stream->avail_out = room;
    lzma_ret result = lzma_code(stream, LZMA_RUN);
    self->in = (const char *)stream->next_in;
    self->out = (char *)stream->next_out;
    self->finished = result != LZMA_OK;
    /* With the output full, liblzma has looked ahead, perhaps at a match beyond the shortened
     * dictionary. That is no error. */
    return result == LZMA_DATA_ERROR && stream->avail_out ? damaged("it is not valid LZMA")
                                                          : TDICT_OK;
}

static void end_lzma(tdi_decoder *self)
{
    lzma_end(&self->lzma);
}

#endif

static const codec codecs[] = {
    [TDI_ZIP_DEFLATED] = {.name = "deflate",
                          .library = "zlib",
                          .most_expansion = 1032,
                          .begin = begin_deflate,
                          .step = step_deflate,
                          .end = end_deflate},
    /* A block takes over 23 bytes, and holds at most 180,000 runs of 259. */
    [TDI_ZIP_BZIP2] = {.name = "bzip2",
                       .library = "libbz2",
                       .most_expansion = 2 << 20,
#ifdef HAVE_BZIP2
                       .begin = begin_bzip2,
                       .step = step_bzip2,
                       .end = end_bzip2
#endif
    },
    [TDI_ZIP_LZMA] = {.name = "LZMA",
                      .library = "liblzma",
                      .most_expansion = 7100,
#ifdef HAVE_LZMA
                      .begin = begin_lzma,
                      .step = step_lzma,
                      .end = end_lzma
#endif
    },
};

int64_t tdi_most_expansion(int method)
{
    return method < (int)TDI_COUNT(codecs) ? codecs[method].most_expansion : 0;
}

tdict_status tdi_decoder_new(int method, const char *data, int64_t size, int64_t wanted,
                             tdi_decoder **out)
{
    const codec *chosen = &codecs[method];
    if (!chosen->begin)
        return tdi_fail(TDICT_E_UNSUPPORTED, "%s data needs %s, which this build lacks",
                        chosen->name, chosen->library);
    if (!(*out = calloc(1, sizeof **out)))
        return tdi_no_memory();
    (*out)->codec = chosen;
    (*out)->start = (*out)->in = data;
    (*out)->end = data + size;
    return chosen->begin(*out, wanted);
}

void tdi_decoder_free(tdi_decoder **self)
{
    if (*self)
        (*self)->codec->end(*self);
    free(*self);
}

tdict_status tdi_decode_bytes(tdi_decoder *self, char *out, int64_t size)
{
    for (self->out = out; self->out != out + size;) {
        if (self->finished)
            return damaged("it ends early");
        const char *in_before = self->in, *out_before = self->out;
        TDI_TRY(self->codec->step(self, (unsigned)TDI_MIN(self->end - self->in, STEP_BYTES),
                                  (unsigned)TDI_MIN(out + size - self->out, STEP_BYTES)));
        self->finished |= self->in == in_before && self->out == out_before;
    }
    return TDICT_OK;
}

int64_t tdi_decoder_consumed(const tdi_decoder *self)
{
    return self->in - self->start;
}
