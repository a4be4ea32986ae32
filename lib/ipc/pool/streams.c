#include "ipc/pool/streams.h"

#include <stdio.h>
#include <stdio_ext.h>

/* The list of streams is in glibc's ABI, though no longer in its headers. */
void lock_streams(void) __asm__("_IO_list_lock");
void unlock_streams(void) __asm__("_IO_list_unlock");
void *first_stream(void) __asm__("_IO_iter_begin");
void *end_of_streams(void) __asm__("_IO_iter_end");
void *next_stream(void *at) __asm__("_IO_iter_next");
FILE *stream_at(void *at) __asm__("_IO_iter_file");

static void each_free_stream_with_output(int (*act)(FILE *stream))
{
    lock_streams();
    for (void *at = first_stream(); at != end_of_streams(); at = next_stream(at)) {
        FILE *stream = stream_at(at);
        if (ftrylockfile(stream))
            continue;
        if (__fpending(stream))
            act(stream);
        funlockfile(stream);
    }
    unlock_streams();
}

void tdi_flush_free_streams(void)
{
    each_free_stream_with_output(fflush);
}

static int purge(FILE *stream)
{
    __fpurge(stream);
    return 0;
}

void tdi_drop_pending_output(void)
{
    each_free_stream_with_output(purge);
}
