/* Writing raw deflate streams. */
#ifndef TDI_IO_CODEC_DEFLATE_H
#define TDI_IO_CODEC_DEFLATE_H

#include "io/sink.h"

typedef struct tdi_zlib tdi_zlib;

tdict_status tdi_deflater_new(tdi_zlib **out);
void tdi_zlib_free(tdi_zlib **self);

/* `data` NULL ends the stream, and begins another. */
tdict_status tdi_deflate(tdi_zlib *self, const char *data, int64_t size, tdi_sink *out);

#endif
