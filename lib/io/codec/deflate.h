/* Writing raw deflate streams. */
#ifndef TDI_IO_CODEC_DEFLATE_H
#define TDI_IO_CODEC_DEFLATE_H

#include "io/sink.h"

typedef struct tdi_deflater tdi_deflater;

tdict_status tdi_deflater_new(tdi_deflater **out);
void tdi_deflater_free(tdi_deflater **self);

/* `data` NULL ends the stream, and begins another. */
tdict_status tdi_deflate(tdi_deflater *self, const char *data, int64_t size, tdi_sink *out);

#endif
