/* A pass over JSON before it is parsed. json-c clamps integers that are too large, mangles some
 * surrogate pairs, and does not check UTF-8 fully, so this refuses or respells whatever it would
 * misread. It also refuses what only json-c's strict mode would, since in 0.18 that mode refuses
 * every string that is not ASCII. */
#ifndef TDI_IO_CODEC_JSON_SCAN_H
#define TDI_IO_CODEC_JSON_SCAN_H

#include "io/codec/json.h"

/* A manifest takes three levels for each of a dict's. */
enum { TDI_JSON_MAX_NESTING = 256 };

static inline bool tdi_json_is_space(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

/* Append to `safe` the text to parse, and take what its values will cost out of `*budget`.
 * `delimiters`, unless NULL, gets as size_t the places in `safe` of the outermost value's own
 * brackets, colons and commas. */
tdict_status tdi_json_scan(const char *text, size_t length, int64_t *budget, tdi_buffer *safe,
                           tdi_buffer *delimiters);

#endif
