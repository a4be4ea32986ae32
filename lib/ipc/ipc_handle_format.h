/* The bytes of an IPC handle: a head, and then a dict. Numbers are int64; text is a length, then
 * its bytes and a NUL, padded to 8.
 *
 *   dict    kind, locked, and then
 *             dense:     shape, a dim name for each dim, count, (key, entry kind, entry)...,
 *                        whether it has attributes, and if so its metadata and class name,
 *                        whether it has a home, and if so a source and, by value, its traits
 *             stack:     dim, dim name, count, dict...
 *             sub-dict:  its map and any picks, whether its parent is the last sub-dict's, and if
 *                        not the parent as a dict
 *   kind    a tdict_entry_kind, or TDI_UNBATCHED_LEAF for a leaf that goes without batch dims
 *   entry   a dict; or dtype (0 if non-tensor), shape, source, and then
 *             by value:      tdi_ipc_handle_traits, the elements
 *             by reference:  [tdi_ipc_handle_cells], offset, strides
 *   source  TDI_BY_VALUE; or TDI_BY_PATH, tdi_ipc_handle_file and a path; or TDI_BY_LAST_PATH; or
 *           the position of a descriptor, and at its first use tdi_ipc_handle_file and a path
 */
#ifndef TDI_IPC_IPC_HANDLE_FORMAT_H
#define TDI_IPC_IPC_HANDLE_FORMAT_H

#include "dict/non_tensor/text.h"
#include "storage/origin.h"

#include <tdict/binding.h>

enum { TDI_BY_VALUE = -1, TDI_BY_PATH = -2, TDI_BY_LAST_PATH = -3 };
enum { TDI_UNBATCHED_LEAF = -1 };
enum { TDI_NO_NAME = -1, TDI_IPC_HANDLE_ALIGNMENT = 8 };

typedef struct tdi_ipc_handle_head {
    uint32_t release;  /* TDICT_VERSION_NUMBER */
    uint32_t checksum; /* of all that follows it */
    uint64_t fd_count;
} tdi_ipc_handle_head;

typedef struct tdi_ipc_handle_traits {
    int16_t backing, read_only, shares_writes, leased;
} tdi_ipc_handle_traits;

typedef struct tdi_ipc_handle_file {
    tdi_ipc_handle_traits traits;
    int64_t mapped_bytes;
    tdi_file_id id;
} tdi_ipc_handle_file;

typedef struct tdi_ipc_handle_cells {
    int64_t offset, count, per_element;
    tdi_cells cells;
} tdi_ipc_handle_cells;

uint32_t tdi_ipc_handle_checksum(const char *bytes, size_t size);

#endif
