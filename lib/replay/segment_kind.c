/* Telling what a segment holds. A replay buffer is stored as a dict, so no lower layer could. */
#include "dict/arena/format.h"
#include "replay/ring.h"
#include "storage/mapping.h"

tdict_status tdict_segment_kind_of(int fd, tdict_segment_kind *out)
{
    TDI_REQUIRE(out);
    tdi_header header;
    if (!tdi_read_exactly(fd, &header, sizeof header) &&
        !memcmp(header.magic, TDI_MAGIC, TDI_MAGIC_BYTES) &&
        (header.role == TDI_ROLE_BOARD || header.role == TDI_ROLE_QUEUE)) {
        *out = header.role == TDI_ROLE_BOARD ? TDICT_BOARD_SEGMENT : TDICT_QUEUE_SEGMENT;
        return TDICT_OK;
    }
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_AUTO_DICT tdict *whole = NULL;
    TDI_AUTO_RING tdict_replay *ring = NULL;
    TDI_TRY(tdi_file_attach(fd, TDICT_READ_ONLY, tdi_backing_of_fd(fd), &arena));
    TDI_TRY(tdi_arena_open(arena, &whole));
    tdict_status status = tdict_replay_from_dict(whole, &ring);
    if (status == TDICT_E_NO_MEMORY)
        return status;
    *out = status ? TDICT_DICT_SEGMENT : TDICT_REPLAY_SEGMENT;
    return TDICT_OK;
}
