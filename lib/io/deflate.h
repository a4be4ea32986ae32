/* Raw deflate streams. Only deflate.c knows zlib, and says so if the build lacks it. */
#ifndef TDI_DEFLATE_H
#define TDI_DEFLATE_H

#include "io/outlet.h"

/* No stream expands to more than this many times its size. */
enum { TDI_MOST_DEFLATION = 1032 };

typedef struct tdi_zlib tdi_zlib;

void tdi_zlib_free(tdi_zlib **self);
#define TDI_INFLATER(name) TDI_CLEANUP(tdi_zlib_free) tdi_zlib *(name) = NULL

tdict_status tdi_inflater_new(const char *data, int64_t size, tdi_zlib **out);

/* The next `size` bytes, which must be there. */
tdict_status tdi_inflate(tdi_zlib *self, char *out, int64_t size);
int64_t tdi_inflater_consumed(const tdi_zlib *self);

tdict_status tdi_deflater_new(tdi_zlib **out);

/* `data` NULL ends the stream, and begins another. */
tdict_status tdi_deflate(tdi_zlib *self, const char *data, int64_t size, tdi_outlet *out);

#endif
