/* Keeping the application's buffered output from being written again by a forked child. */
#ifndef TDI_IPC_POOL_STREAMS_H
#define TDI_IPC_POOL_STREAMS_H

/* Before a fork. Unlike fflush(NULL), this does not wait for a stream that another thread is using,
 * which one that is blocked in fgets() does for good. */
void tdi_flush_free_streams(void);

/* After it, in the child: what is still buffered is the parent's to write. */
void tdi_drop_pending_output(void);

#endif
