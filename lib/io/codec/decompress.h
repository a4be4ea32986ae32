/* The data of compressed zip members. Only decompress.c knows the libraries that decode it, and
 * says so if the build lacks one. */
#ifndef TDI_IO_CODEC_DECOMPRESS_H
#define TDI_IO_CODEC_DECOMPRESS_H

#include "base/error.h"

/* The methods, as zip numbers them. */
enum { TDI_ZIP_DEFLATED = 8, TDI_ZIP_BZIP2 = 12, TDI_ZIP_LZMA = 14 };

/* No stream expands to more than this many times its size. 0 for any other method than these. */
int64_t tdi_most_expansion(int method);

typedef struct tdi_decoder tdi_decoder;

void tdi_decoder_free(tdi_decoder **self);
#define TDI_DECODER(name) TDI_CLEANUP(tdi_decoder_free) tdi_decoder *(name) = NULL

/* `wanted` is the most that will be decoded in all. */
tdict_status tdi_decoder_new(int method, const char *data, int64_t size, int64_t wanted,
                             tdi_decoder **out);

/* The next `size` bytes, which must be there. */
tdict_status tdi_decode_bytes(tdi_decoder *self, char *out, int64_t size);
int64_t tdi_decoder_consumed(const tdi_decoder *self);

#endif
