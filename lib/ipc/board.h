/* Publishing in steps, for a writer that fills the next version where it lies. */
#ifndef TDI_IPC_BOARD_H
#define TDI_IPC_BOARD_H

#include "base/compiler.h"

#include <tdict/board.h>

typedef struct tdi_board_write {
    tdict_board *board; /* NULL until it is begun */
    tdict *td;          /* borrowed */
    uint32_t slot;
} tdi_board_write;

/* Become the writer, and take a slot that no reader holds. Unless it is NULL, copy `td` there. */
TDI_SHARED tdict_status tdi_board_begin(tdict_board *board, const tdict *td,
                                        tdi_board_write *write);

/* Make the slot the latest version if `status` is TDICT_OK, and return that. */
TDI_SHARED tdict_status tdi_board_end(const tdi_board_write *write, tdict_status status);

#endif
