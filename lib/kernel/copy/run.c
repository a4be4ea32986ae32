#include "kernel/copy/run.h"

static size_t bytes_to_next_line(const char *address)
{
    return -(uintptr_t)address % TDI_CACHE_LINE;
}

void tdi_copy_long_run(char *dst, const char *src, int64_t bytes, const tdi_simd *stream)
{
    if (!stream || bytes < TDI_MIN_STREAMED_RUN) {
        tdi_copy_run(dst, src, bytes);
        return;
    }
    int64_t head = (int64_t)bytes_to_next_line(dst), lines = (bytes - head) / TDI_CACHE_LINE;
    int64_t done = head + lines * TDI_CACHE_LINE;
    tdi_copy_run(dst, src, head);
    stream->stream_copy(dst + head, src + head, lines);
    tdi_copy_run(dst + done, src + done, bytes - done);
}

void tdi_fill_run(char *dst, int64_t bytes, const char *item, int64_t item_size,
                  const tdi_simd *stream)
{
    bool streamed = stream && bytes >= TDI_MIN_STREAMED_RUN, one_byte = true;
    for (int64_t i = 1; i < item_size; i++)
        one_byte &= item[i] == item[0];
    if (one_byte && !streamed) {
        memset(dst, item[0], (size_t)bytes);
        return;
    }
    /* Two lines of items hold a line of them at any phase. */
    char pattern[2 * TDI_CACHE_LINE];
    memcpy(pattern, item, (size_t)item_size);
    for (size_t have = (size_t)item_size; have < sizeof pattern; have *= 2)
        memcpy(pattern + have, pattern, have);
    int64_t head = TDI_MIN((int64_t)bytes_to_next_line(dst), bytes);
    int64_t lines = (bytes - head) / TDI_CACHE_LINE, done = head + lines * TDI_CACHE_LINE;
    memcpy(dst, pattern, (size_t)head % TDI_CACHE_LINE);
    (streamed ? stream : &tdi_isa_portable)->stream_fill(dst + head, pattern + head, lines);
    memcpy(dst + done, pattern + head, (size_t)(bytes - done) % TDI_CACHE_LINE);
}
