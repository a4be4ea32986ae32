#include "replay/recovery.h"

#include "dict/non_tensor/cells.h"
#include "replay/hash.h"
#include "replay/ring.h"
#include "storage/origin.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

typedef struct column {
    const char *data;
    size_t row_bytes;
    const tdi_text *with_slots; /* if these are the cells of such a text */
} column;

static tdict_status find_columns(const tdict *td, int64_t capacity, tdi_buffer *columns)
{
    TDI_EACH_ENTRY (entry, td->table) {
        if (entry->field->kind == TDICT_NESTED) {
            tdict *child;
            TDI_TRY(tdi_child(td, entry, &child));
            TDI_TRY(find_columns(child, capacity, columns));
            continue;
        }
        tdi_leaf leaf;
        TDI_TRY(tdi_leaf_with_data(td, entry, &td->map, &leaf));
        const tdi_text *text = tdi_leaf_is_text(&leaf) ? tdi_text_of(leaf.storage) : NULL;
        if (!tdi_leaf_is_row_major(&leaf) || (text && !text->per_element))
            continue;
        int64_t item = text ? text->cells.width : tdi_item_size(leaf.dtype);
        column it = {leaf.base + leaf.offset,
                     (size_t)(tdi_numel(tdi_leaf_shape(&leaf)) / capacity * item),
                     text && text->cells.slots ? text : NULL};
        tdi_buffer_append(columns, &it, sizeof it);
    }
    return tdi_buffer_status(columns);
}

static uint64_t hash_slots(const column *it, int64_t row, uint64_t key)
{
    int64_t each = (int64_t)it->row_bytes / it->with_slots->cells.width;
    uint64_t sum = 0;
    for (int64_t element = row * each; element < (row + 1) * each; element++) {
        tdi_name value = tdi_cell_slot_value(it->with_slots, element);
        sum += tdi_hash_bytes(value.text, value.length, tdi_random(&key));
    }
    return sum;
}

static uint64_t hash_frames(const tdi_frames *frames, int64_t slot, uint64_t key)
{
    const uint32_t *number = tdi_frame_numbers(frames, slot);
    uint64_t sum = 0;
    for (const tdi_stack *it = frames->stacks; it < frames->stacks + frames->count; it++)
        for (int64_t left = it->sides * it->settings.frames; left--;)
            sum += tdi_hash_bytes(tdi_frame_at(it, *number++), (size_t)it->settings.frame_bytes,
                                  tdi_random(&key));
    return sum;
}

static void sum_rows(const tdict_replay *ring, int64_t slot, uint32_t lap, int count,
                     uint64_t *sums)
{
    const tdi_word *links = ring->episodes.links;
    uint64_t random = 0, key = tdi_random(&random);
    for (int i = 0; i < count; i++)
        sums[i] = tdi_hash_pair(
            lap, links ? atomic_load_explicit(&links[slot + i], memory_order_relaxed) : 0, key);
    const column *it = (const column *)ring->recovery.columns.data;
    for (size_t left = TDI_ITEMS(&ring->recovery.columns, column); left--; it++) {
        key = tdi_random(&random);
        for (int i = 0; i < count; i++)
            sums[i] +=
                tdi_hash_bytes(it->data + (size_t)(slot + i) * it->row_bytes, it->row_bytes, key);
        for (int i = 0; it->with_slots && i < count; i++)
            sums[i] += hash_slots(it, slot + i, key);
    }
    TDI_RACE_ON_PURPOSE(Begin); /* the frames of a row that has expired may be reused */
    for (int i = 0; ring->frames.count && i < count; i++)
        sums[i] += hash_frames(&ring->frames, slot + i, random);
    TDI_RACE_ON_PURPOSE(End);
}

void tdi_recovery_checksum_rows(const tdict_replay *ring, int64_t slot, uint32_t lap, int64_t count)
{
    enum { AT_ONCE = 64 };
    for (int64_t end = slot + count; ring->recovery.checksums && slot < end; slot += AT_ONCE) {
        uint64_t sums[AT_ONCE];
        int some = (int)TDI_MIN(end - slot, AT_ONCE);
        sum_rows(ring, slot, lap, some, sums);
        for (int i = 0; i < some; i++)
            atomic_store_explicit(&ring->recovery.checksums[slot + i], sums[i],
                                  memory_order_relaxed);
    }
}

/* The cursor on the disk may be older than the row, whose id would then be given out again. */
static bool reached_the_disk(const tdict_replay *ring, int64_t slot, uint64_t stamp)
{
    uint64_t sum;
    int64_t cursor = tdict_replay_cursor(ring), id = tdi_id_of(ring, cursor, slot, stamp);
    sum_rows(ring, slot, tdi_tag_in(stamp), 1, &sum);
    return id >= 0 && id < cursor && sum == ring->recovery.checksums[slot];
}

uint64_t tdi_verified_stamp_at(const tdict_replay *ring, int64_t slot)
{
    uint64_t stamp = tdi_row_at(ring, slot);
    bool doubtful = ring->recovery.suspect && tdi_is_whole(stamp);
    return doubtful && !reached_the_disk(ring, slot, stamp) ? 0 : stamp;
}

/* What other words say of the rows may be older or newer than the rows. */
static void note_rows_again(const tdict_replay *ring)
{
    _Atomic int64_t *successors = ring->episodes.successors;
    for (int64_t slot = 0; successors && slot < ring->capacity; slot++)
        if (successors[slot] >= tdict_replay_cursor(ring))
            successors[slot] = 0;
    for (int64_t slot = 0; slot < ring->capacity; slot++) {
        uint64_t stamp = tdi_row_at(ring, slot);
        if (tdi_is_whole(stamp))
            tdi_ring_note_row(ring, slot, tdi_id_of(ring, tdict_replay_cursor(ring), slot, stamp));
    }
}

/* Another process may have done the same, and be writing by now. */
static void drop_lost_rows(tdict_replay *ring)
{
    for (int64_t slot = 0; slot < ring->capacity; slot++) {
        uint64_t stamp = tdi_stamp_at(ring, slot);
        while (tdi_is_whole(stamp) && !reached_the_disk(ring, slot, stamp) &&
               !atomic_compare_exchange_strong(&ring->stamps[slot], &stamp, 0))
            continue;
    }
    note_rows_again(ring);
    tdi_priorities_refresh(&ring->priorities, 0, ring->capacity);
    ring->control->highest = TDI_HIGHEST_UNKNOWN;
    ring->control->session = ring->recovery.session;
}

/* Where the boot cannot be told, no two handles have one session. */
static uint64_t find_session(int fd)
{
    struct {
        char boot[40];
        tdi_file_id file;
    } key = {0};
    TDI_AUTO_CLOSE int boot = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (boot < 0 || read(boot, key.boot, sizeof key.boot) <= 0 || tdi_identify(fd, "", &key.file))
        return tdi_entropy() | 1;
    return tdi_fingerprint(&key, sizeof key);
}

tdict_status tdi_recovery_open(tdict_replay *ring)
{
    tdi_recovery *self = &ring->recovery;
    if (!self->checksums)
        return TDICT_OK;
    TDI_TRY(find_columns(ring->data, ring->capacity, &self->columns));
    self->session = find_session(ring->arena->fd);
    uint64_t last = ring->control->session;
    bool cut_off = last && last != self->session;
    if (cut_off && ring->writable)
        drop_lost_rows(ring);
    self->suspect = cut_off && !ring->writable;
    return TDICT_OK;
}

tdict_status tdi_recovery_begin_writing(tdict_replay *ring)
{
    if (!ring->recovery.checksums || ring->control->session)
        return TDICT_OK;
    ring->control->session = ring->recovery.session;
    if (!msync(ring->arena->base, (size_t)((char *)(ring->control + 1) - ring->arena->base),
               MS_SYNC))
        return TDICT_OK;
    return tdi_fail_os(errno, "cannot mark the buffer's file as in use");
}

/* Writer ids are the only locks on the file. */
static bool has_writers(int fd)
{
    struct flock all = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    return fcntl(fd, F_OFD_GETLK, &all) || all.l_type != F_UNLCK;
}

/* A writer takes its id and then looks at the mark, so either it or the second look here sees the
 * other. If anything fails the mark stays, which costs only a check at the next boot. */
static void sync_and_unmark(tdict_replay *ring)
{
    struct stat file;
    int fd = ring->arena->fd;
    int64_t cursor = tdict_replay_cursor(ring);
    uint64_t rewrites = ring->control->rewrites;
    if (fstat(fd, &file) || !file.st_nlink || has_writers(fd) || fdatasync(fd))
        return;
    ring->control->session = 0;
    if (has_writers(fd) || tdict_replay_cursor(ring) != cursor ||
        ring->control->rewrites != rewrites)
        ring->control->session = ring->recovery.session;
}

void tdi_recovery_close(tdict_replay *ring)
{
    if (ring->recovery.session && ring->writable && ring->control->session)
        sync_and_unmark(ring);
    tdi_buffer_free(&ring->recovery.columns);
}
