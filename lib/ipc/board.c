/* Versioned publishing.
 *
 * The segment is a control block and then a growing row of slots, each an arena. One word names the
 * latest version and its slot. A reader pins that slot, and then checks that it is still the
 * latest. The writer fills a slot that is neither the latest nor pinned, and then stores the word.
 * So a pin that the writer missed was taken after the slot had ceased to be the latest, and fails
 * its check.
 */
#include "ipc/board.h"

#include "base/wait.h"
#include "dict/arena/format.h"
#include "dict/copy/skeleton.h"
#include "dict/write/txn.h"
#include "ipc/liveness.h"
#include "storage/huge_pages.h"
#include "storage/mapping.h"

#include <inttypes.h>

enum { SLOT_BITS = 20, MAX_SLOTS = 1 << SLOT_BITS, LARGEST_PAGE = 64 << 10 };

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): readers poll one line only */
typedef struct control {
    tdi_header header; /* `total_bytes` and `data_offset` are those of each slot */
    _Alignas(TDI_FALSE_SHARING) _Atomic uint64_t latest; /* version << SLOT_BITS | slot */
    atomic_int publications;                             /* a futex */
    _Alignas(TDI_FALSE_SHARING) _Atomic uint32_t writer; /* the id of the active writer, or 0 */
    _Atomic uint32_t slots;
} control;

typedef struct slot {
    tdi_storage *window;
    tdict *td; /* for writing */
} slot;

struct tdict_board {
    tdi_refs refs;
    tdi_storage *segment;
    control *shared;
    int64_t slot_bytes;
    tdi_liveness liveness;
    tdi_buffer slots; /* those mapped so far; changed only while forks are held */
};

/* The storage behind a reader's view. */
typedef struct pinned_slot {
    tdi_storage storage;
    tdict_board *board;
    tdi_origin origin; /* its descriptor is the pin */
} pinned_slot;

static uint32_t slot_in(uint64_t latest)
{
    return latest % MAX_SLOTS;
}

static int64_t slot_offset(const tdict_board *board, uint32_t index)
{
    int64_t unit = board->slot_bytes < TDI_WORTH_HUGE_PAGES ? LARGEST_PAGE : TDI_HUGE_PAGE;
    return unit + index * TDI_ROUND_UP(board->slot_bytes, unit);
}

void tdict_board_release(tdict_board *board)
{
    if (!board || !tdi_ref_drop(&board->refs, 1))
        return;
    for (size_t i = 0; i < TDI_ITEMS(&board->slots, slot); i++) {
        const slot *mapped = (slot *)board->slots.data + i;
        tdict_release(mapped->td);
        tdi_storage_drop(mapped->window, 1);
    }
    tdi_buffer_free(&board->slots);
    tdi_private_close(&board->liveness.lock);
    tdi_storage_drop(board->segment, 1);
    free(board);
}

static void release_at(tdict_board **board)
{
    tdict_board_release(*board);
}

#define AUTO_BOARD TDI_CLEANUP(release_at)

static tdict_status new_handle(tdict_board **out)
{
    *out = calloc(1, sizeof **out);
    if (!*out)
        return tdi_no_memory();
    (*out)->refs = 1;
    return TDICT_OK;
}

static tdict_status map_slot(tdict_board *board, uint32_t index, bool to_write, slot *out)
{
    size_t needed = (index + 1) * sizeof(slot);
    board->slots.failed = false;
    if (board->slots.size < needed && !tdi_buffer_extend(&board->slots, needed - board->slots.size))
        return tdi_no_memory();
    slot *it = (slot *)board->slots.data + index;
    if (!it->window)
        TDI_TRY(tdi_map_window(board->segment, slot_offset(board, index), board->slot_bytes,
                               &it->window));
    if (to_write && !it->td)
        TDI_TRY(tdi_arena_open(it->window, &it->td));
    *out = *it;
    return TDICT_OK;
}

/* Borrowed. Mappings are kept, so that a later version in the same slot takes no page faults. */
static tdict_status get_slot(tdict_board *board, uint32_t index, bool to_write, slot *out)
{
    tdi_hold_forks();
    tdict_status status = map_slot(board, index, to_write, out);
    tdi_allow_forks();
    return status;
}

/* A slot counts only once it is whole, so the next writer redoes what a dead one began. */
static tdict_status add_slot(tdict_board *board)
{
    uint32_t index = board->shared->slots;
    if (index == MAX_SLOTS)
        return tdi_fail(TDICT_E_LIMIT, "readers hold %d versions", MAX_SLOTS);
    slot added, first;
    TDI_TRY(tdi_shm_explain(
        tdi_reserve_end(board->segment->fd, slot_offset(board, index), board->slot_bytes)));
    TDI_TRY(get_slot(board, index, false, &added));
    TDI_TRY(get_slot(board, 0, false, &first));
    if (index)
        memcpy(added.window->base, first.window->base, board->shared->header.data_offset);
    board->shared->slots = index + 1;
    return TDICT_OK;
}

static tdict_status make_segment(void *context, const tdict_place *where, int64_t slot_bytes,
                                 tdi_storage **out)
{
    tdict_board *board = context;
    slot first;
    TDI_TRY(tdi_shm_new(where, sizeof(control), 0, true, &board->segment));
    board->shared = (control *)board->segment->base;
    board->slot_bytes = slot_bytes;
    TDI_TRY(add_slot(board));
    TDI_TRY(get_slot(board, 0, false, &first));
    *out = tdi_storage_retain(first.window);
    return TDICT_OK;
}

static tdict_status copy_whole(const tdict *dst, const tdict *src)
{
    if (!tdi_same_shape(tdi_batch(dst), tdi_batch(src)))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s is not the board's, %s",
                        TDI_SHOW(tdi_batch(src)), TDI_SHOW(tdi_batch(dst)));
    TDI_TXN(txn);
    txn.same_keys = txn.same_shapes = txn.same_values = true;
    TDI_TRY(tdi_txn_copy(&txn, dst, NULL, src, NULL));
    return tdi_txn_commit(&txn);
}

tdict_status tdict_board_new(const tdict *first, const tdict_place *place, tdict_board **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(first);
    tdict_place where;
    TDI_TRY(tdi_place_read(place ? place : TDICT_IN_SHM(NULL), &where));
    if (where.backing != TDICT_SHM)
        return tdi_fail(TDICT_E_ARG, "a board lives in TDICT_SHM; tdict_save() keeps a version");
    AUTO_BOARD tdict_board *board = NULL;
    TDI_AUTO_DICT tdict *skeleton = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(new_handle(&board));
    TDI_TRY(tdi_skeleton_new(first, NULL, &(tdi_skeleton_opts){.text = TDI_ANY_TEXT}, &skeleton));
    TDI_TRY(tdi_arena_new_by(skeleton, &where, make_segment, board, &arena));
    TDI_TRY(copy_whole(skeleton, first));
    memcpy(&board->shared->header, arena->base, sizeof(tdi_header));
    board->shared->header.role = TDI_ROLE_BOARD;
    board->shared->latest = 1 << SLOT_BITS;
    TDI_TRY(add_slot(board));
    TDI_TRY(tdi_storage_publish(board->segment, false));
    *out = TDI_TAKE(board);
    return TDICT_OK;
}

/* Takes the segment over. Others may have added slots since it was mapped. */
static tdict_status adopt(tdi_storage *segment, tdict_board **out)
{
    TDI_AUTO_STORAGE tdi_storage *owned = segment;
    const tdi_header *header = (const tdi_header *)segment->base;
    if (segment->size < (int64_t)sizeof(control) ||
        memcmp(header->magic, TDI_MAGIC, TDI_MAGIC_BYTES) != 0 || header->role != TDI_ROLE_BOARD)
        return tdi_fail(TDICT_E_FORMAT, "the segment does not hold a board");
    if (!tdi_is_known_version(header->version) || header->total_bytes > (uint64_t)segment->size ||
        header->data_offset > header->total_bytes)
        return tdi_fail(TDICT_E_FORMAT, "the board is damaged, or of a later release");
    TDI_TRY(new_handle(out));
    (*out)->shared = (control *)segment->base;
    (*out)->slot_bytes = (int64_t)header->total_bytes;
    (*out)->segment = TDI_TAKE(owned);
    return TDICT_OK;
}

tdict_status tdict_board_attach(const char *name, tdict_access access, tdict_board **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(name);
    TDI_TRY(tdi_shared_access_check(access, "a board"));
    tdi_storage *segment;
    TDI_TRY(tdi_shm_attach(name, access, &segment));
    return tdi_in_file(adopt(segment, out), name);
}

tdict_status tdict_board_attach_fd(int fd, tdict_access access, tdict_board **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_shared_access_check(access, "a board"));
    tdi_storage *segment;
    TDI_TRY(tdi_file_attach(fd, access, TDICT_SHM, &segment));
    return adopt(segment, out);
}

int tdict_board_fd(const tdict_board *board)
{
    return board ? board->segment->fd : -1;
}

static tdict_status take_free_slot(tdict_board *board, tdi_board_write *write)
{
    control *shared = board->shared;
    uint32_t index = 0;
    while (index < shared->slots &&
           (index == slot_in(shared->latest) || tdi_is_leased(board->segment->fd, index)))
        index++;
    if (index == shared->slots)
        TDI_TRY(add_slot(board));
    slot free_slot;
    TDI_TRY(get_slot(board, index, true, &free_slot));
    write->td = free_slot.td;
    write->slot = index;
    return TDICT_OK;
}

tdict_status tdi_board_begin(tdict_board *board, const tdict *td, tdi_board_write *write)
{
    if (board->segment->read_only)
        return tdi_fail(TDICT_E_READ_ONLY, "the board was attached read-only");
    uint32_t writer_id, writer = 0;
    TDI_TRY(tdi_writer_id(&board->liveness, board->segment->fd, &writer_id));
    while (!atomic_compare_exchange_strong(&board->shared->writer, &writer, writer_id))
        if (writer && tdi_writer_is_alive(board->segment->fd, writer))
            return tdi_fail(TDICT_E_STATE, "another writer is publishing on this board");
    write->board = board;
    TDI_TRY(take_free_slot(board, write));
    return td ? copy_whole(write->td, td) : TDICT_OK;
}

tdict_status tdi_board_end(const tdi_board_write *write, tdict_status status)
{
    if (!write->board)
        return status;
    control *shared = write->board->shared;
    if (!status)
        shared->latest = ((shared->latest >> SLOT_BITS) + 1) << SLOT_BITS | write->slot;
    shared->writer = 0;
    shared->publications++;
    tdi_futex_wake(&shared->publications, TDI_ALL_BITS);
    return status;
}

tdict_status tdict_board_publish(tdict_board *board, const tdict *td)
{
    TDI_REQUIRE(board);
    TDI_REQUIRE(td);
    tdi_board_write write = {0};
    return tdi_board_end(&write, tdi_board_begin(board, td, &write));
}

uint64_t tdict_board_version(const tdict_board *board)
{
    return board ? board->shared->latest >> SLOT_BITS : 0;
}

static void unpin(tdi_storage *storage)
{
    pinned_slot *self = (pinned_slot *)storage;
    /* The kernel orders our reads before the next write; this says so in terms of C11 too. */
    tdi_hold_forks();
    close(self->origin.fd);
    tdi_allow_forks();
    tdict_board_release(self->board);
    free(self);
}

static tdict_status pin_latest(const tdict_board *board, int *pin, uint64_t *latest)
{
    for (*latest = board->shared->latest;; close(tdi_take_fd(pin))) {
        uint32_t pinned = slot_in(*latest);
        TDI_TRY(tdi_lease(board->segment->fd, pinned, pin));
        *latest = board->shared->latest;
        if (slot_in(*latest) == pinned)
            return TDICT_OK;
    }
}

tdict_status tdict_board_latest(tdict_board *board, tdict **out, uint64_t *version)
{
    static const tdi_storage_ops ops = {.destroy = unpin};
    TDI_RESULT(out);
    TDI_REQUIRE(board);
    TDI_AUTO_CLOSE int pin = -1;
    uint64_t latest;
    slot pinned;
    TDI_TRY(pin_latest(board, &pin, &latest));
    TDI_TRY(get_slot(board, slot_in(latest), false, &pinned));
    pinned_slot *held = malloc(sizeof *held);
    if (!held)
        return tdi_no_memory();
    tdi_ref_add(&board->refs, 1);
    *held = (pinned_slot){
        .storage = {.base = pinned.window->base,
                    .mapping = pinned.window,
                    .read_only = true,
                    .shares_writes = true,
                    .leased = true,
                    .backing = TDICT_SHM,
                    .fd = -1,
                    .origin = &held->origin,
                    .size = board->slot_bytes,
                    .ops = &ops,
                    .refs = 1},
        .board = board,
        .origin = {.fd = tdi_take_fd(&pin), .offset = slot_offset(board, slot_in(latest))}};
    TDI_AUTO_STORAGE tdi_storage *arena = &held->storage;
    TDI_TRY(tdi_arena_open(arena, out));
    if (version)
        *version = latest >> SLOT_BITS;
    return TDICT_OK;
}

tdict_status tdict_board_wait(const tdict_board *board, uint64_t version, double timeout)
{
    TDI_REQUIRE(board);
    tdi_waiter waiter = {.timeout = timeout};
    for (int64_t until;;) {
        int seen = board->shared->publications;
        if (tdict_board_version(board) >= version)
            return TDICT_OK;
        TDI_TRY(tdi_waiting_for(tdi_waiter_check(&waiter, &until), "version %" PRIu64, version));
        tdi_futex_sleep(&board->shared->publications, seen, TDI_ALL_BITS, until);
    }
}
