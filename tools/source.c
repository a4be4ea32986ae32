/* Opening what a path names, and listing what is in it. */
#include "tool.h"

#include <unistd.h>

const char *segment_in(const char *path)
{
    static const char prefix[] = "shm:";
    return strncmp(path, prefix, strlen(prefix)) == 0 ? path + strlen(prefix) : NULL;
}

/* A file may be opened again, and then the same pickles come in the same order. */
static void note_pickle(const char *name, void *context)
{
    source *self = context;
    if (++self->pickles_met <= self->pickles_named)
        return;
    self->pickles_named++;
    warn("%s: leaving out the pickle '%s'", self->path, name);
}

static tdict_status attach_board(const char *name, source *self)
{
    tdict_board *board;
    self->format_name = "board";
    tdict_status status = tdict_board_attach(name, TDICT_READ_ONLY, &board);
    if (!status)
        status = tdict_board_latest(board, &self->td, NULL);
    tdict_board_release(board);
    return status;
}

static tdict_status attach_queue(const char *name, source *self)
{
    tdict_queue *queue;
    self->format_name = "queue";
    self->is_model = true;
    tdict_status status = tdict_queue_attach(name, TDICT_READ_ONLY, &queue);
    if (!status)
        status = tdict_shallow_copy(tdict_queue_model(queue), &self->td);
    tdict_queue_release(queue);
    return status;
}

__attribute__((noreturn)) static void refuse_values(const char *path, object_kind kind)
{
    quit(failure_status, "%s is a %s, which has no values to read; try 'tdict ls' or 'tdict top'",
         path, kind_name(kind));
}

/* If the segment is missing or of no known kind, attaching to it as a dict says why. */
static tdict_status attach(const char *name, unsigned flags, source *self)
{
    int fd;
    tdict_segment_kind kind = TDICT_DICT_SEGMENT;
    if (!tdict_shm_observe(name, &fd)) {
        (void)tdict_segment_kind_of(fd, &kind);
        close(fd);
    } else if (object_at(self->path).count) {
        refuse_values(self->path, POOL);
    }
    if (kind == TDICT_BOARD_SEGMENT)
        return attach_board(name, self);
    if (kind == TDICT_QUEUE_SEGMENT && !(flags & TDICT_STRUCTURE_ONLY))
        refuse_values(self->path, QUEUE);
    if (kind == TDICT_QUEUE_SEGMENT)
        return attach_queue(name, self);
    self->format_name = "segment";
    return tdict_attach(name, TDICT_READ_ONLY, &self->td);
}

static void replace(tdict **td, tdict *by)
{
    tdict_release(*td);
    *td = by;
}

static tdict_status set_batch_dims(tdict **td, int rank)
{
    tdict_key_list *keys;
    tdict_entry_info first = {0};
    MUST(tdict_keys(*td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    if (tdict_key_list_size(keys))
        MUST(tdict_describe(*td, tdict_key_list_at(keys, 0), &first));
    tdict_key_list_release(keys);
    if (first.rank < rank)
        quit(failure_status, "the first leaf has fewer than %d dims", rank);
    tdict *copy;
    MUST(tdict_shallow_copy(*td, &copy));
    replace(td, copy);
    return tdict_set_batch_size(copy, (tdict_shape){rank, first.shape});
}

/* Apply --rows and --batch-dims. With no batch dims, --rows slices the leaves' first dim. */
static tdict_status narrow(const request *asked, bool has_rows_already, tdict **td)
{
    bool slices = asked->has_rows && !has_rows_already;
    int rank =
        slices && asked->batch_dims < 0 && !tdict_batch_size(*td).rank ? 1 : asked->batch_dims;
    tdict_status status = rank >= 0 ? set_batch_dims(td, rank) : TDICT_OK;
    tdict *rows;
    if (!status && slices &&
        !(status = tdict_index(*td, TDICT_RANGE(asked->first_row, asked->end_row), &rows)))
        replace(td, rows);
    if (!status && asked->one_row && !tdict_batch_size(*td).dims[0])
        quit(failure_status, "there is no row %" PRId64, asked->first_row);
    return status;
}

/* The library is given the keys and rows where it can be, so that it decompresses nothing else. */
static tdict_status open_dict(const request *asked, unsigned flags, size_t key_count, source *self)
{
    tdict_status status;
    tdict_replay *replay = open_replay(self->path);
    if (replay) {
        self->format_name = replay_format_name(self->path);
        status = read_replay(asked, replay, !(flags & TDICT_STRUCTURE_ONLY), &self->td);
        self->is_buffer = true;
        tdict_replay_release(replay);
        return status ? status : narrow(asked, true, &self->td);
    }
    if (segment_in(self->path)) {
        tdict *some;
        status = attach(segment_in(self->path), flags, self);
        if (!status && key_count &&
            !(status = tdict_select(self->td, asked->keys, key_count, 0, &some)))
            replace(&self->td, some);
        return status ? status : narrow(asked, false, &self->td);
    }
    bool by_rows = asked->has_rows && asked->batch_dims < 0 && asked->first_row >= 0 &&
                   asked->end_row > asked->first_row;
    for (;; by_rows = false) {
        self->pickles_met = 0;
        status =
            tdict_open(self->path,
                       TDICT_OPTS(tdict_open_opts,
                                  .flags = flags | (asked->skip_pickles ? TDICT_SKIP_PICKLES : 0),
                                  .keys = key_count ? asked->keys : NULL, .key_count = key_count,
                                  .first_row = by_rows ? asked->first_row : 0,
                                  .rows = by_rows ? asked->end_row - asked->first_row : 0,
                                  .max_memory = MAX_MEMORY, .skipped = note_pickle, .context = self,
                                  .format = &self->format, .metadata = &self->metadata),
                       &self->td);
        if (status != TDICT_E_INDEX || !by_rows)
            break;
    }
    self->format_name = tdict_format_name(self->format);
    return status ? status : narrow(asked, by_rows, &self->td);
}

tdict_key own_key(const entry *it)
{
    return (tdict_key){1, it->key.parts + it->key.count - 1, it->key.lengths + it->key.count - 1};
}

int64_t element_count(const entry *it)
{
    int64_t count = 1;
    for (int d = 0; d < it->info.rank; d++)
        count *= it->info.shape[d];
    return count;
}

/* One allocation, at `parts`, has the pointers, the lengths and the last part. */
static tdict_key extend_key(tdict_key outer, const char *name, size_t length)
{
    size_t count = outer.count + 1;
    const char **parts = reallocate(NULL, count * (sizeof(char *) + sizeof(size_t)) + length, 1);
    size_t *lengths = (size_t *)(parts + count);
    for (size_t i = 0; i < outer.count; i++) {
        parts[i] = outer.parts[i];
        lengths[i] = outer.lengths[i];
    }
    parts[outer.count] = memcpy(lengths + count, name, length + 1);
    lengths[outer.count] = length;
    return (tdict_key){count, parts, lengths};
}

static void add_entry(source *self, tdict_key key, tdict *td, tdict_entry_info info)
{
    if (!(self->count & (self->count - 1)))
        self->entries = reallocate(self->entries, 2 * self->count, sizeof *self->entries);
    entry *it = &self->entries[self->count++];
    *it = (entry){.key = key, .path = format_key(key), .info = info, .td = tdict_retain(td)};
    if (info.kind == TDICT_LEAF)
        it->bytes = element_count(it) * (int64_t)tdict_dtype_size(info.dtype);
}

/* Takes `td` over. The leaves of a saved sub-dict with an index array have no address. */
static void add_dict(source *self, tdict_key key, tdict *td)
{
    if (self->needs_addresses && tdict_kind_of(td) == TDICT_SUB_DICT) {
        tdict *copy;
        MUST(tdict_clone(td, TDICT_IN_FILE(NULL), &copy));
        replace(&td, copy);
    }
    tdict_shape batch = tdict_batch_size(td);
    tdict_entry_info info = {.kind = TDICT_NESTED, .rank = batch.rank};
    for (int d = 0; d < batch.rank; d++)
        info.shape[d] = batch.dims[d];
    add_entry(self, key, td, info);
    tdict *inner;
    tdict_key_list *keys = NULL;
    if (tdict_stack_dim(td) < 0)
        MUST(tdict_keys(td, 0, &keys));
    for (int64_t i = 0; !keys && i < batch.dims[tdict_stack_dim(td)]; i++) {
        char name[24];
        MUST(tdict_member(td, i, &inner));
        add_dict(self, extend_key(key, name, (size_t)snprintf(name, sizeof name, "%" PRId64, i)),
                 inner);
    }
    for (size_t i = 0; keys && i < tdict_key_list_size(keys); i++) {
        tdict_key name = tdict_key_list_at(keys, i),
                  whole = extend_key(key, name.parts[0], name.lengths[0]);
        MUST(tdict_describe(td, name, &info));
        if (info.kind != TDICT_NESTED) {
            add_entry(self, whole, td, info);
            continue;
        }
        MUST(tdict_get_dict(td, name, &inner));
        add_dict(self, whole, inner);
    }
    tdict_key_list_release(keys);
    tdict_release(td);
}

static bool one_is_prefix(tdict_key a, tdict_key b)
{
    for (size_t i = 0; i < MIN(a.count, b.count); i++)
        if (a.lengths[i] != b.lengths[i] || memcmp(a.parts[i], b.parts[i], a.lengths[i]) != 0)
            return false;
    return true;
}

static void free_entry(entry *it)
{
    free((void *)it->key.parts);
    free(it->path);
    tdict_release(it->td);
}

/* Keep what is under the keys, and the dicts on the way to them. */
static void filter_entries(const request *asked, source *self)
{
    for (const tdict_key *key = asked->keys; key != asked->keys + asked->key_count; key++) {
        size_t i = 0;
        while (i < self->count && (self->entries[i].key.count != key->count ||
                                   !one_is_prefix(self->entries[i].key, *key)))
            i++;
        if (i == self->count)
            quit(failure_status, "%s: no entry has the key '%s'; 'tdict ls' lists them", self->path,
                 format_key(*key));
    }
    /* From the end, since a key borrows the parts of those around it. */
    size_t first = self->count;
    for (size_t i = self->count; i--;) {
        bool kept = false;
        for (size_t k = 0; k < asked->key_count; k++)
            kept |= one_is_prefix(self->entries[i].key, asked->keys[k]);
        if (kept)
            self->entries[--first] = self->entries[i];
        else
            free_entry(&self->entries[i]);
    }
    memmove(self->entries, self->entries + first, (self->count -= first) * sizeof *self->entries);
}

bool open_source(const request *asked, const char *path, unsigned flags, bool by_member,
                 source *out)
{
    *out =
        (source){.path = path, .needs_addresses = !(flags & (TDICT_VERIFY | TDICT_STRUCTURE_ONLY))};
    tdict_status status = open_dict(asked, flags, asked->key_count, out);
    bool filters = by_member && status == TDICT_E_KEY;
    if (filters) {
        replace(&out->td, NULL);
        status = open_dict(asked, flags, 0, out);
    }
    if (status) {
        close_source(out);
        return false;
    }
    add_dict(out, TDICT_ROOT, tdict_retain(out->td));
    if (filters)
        filter_entries(asked, out);
    for (const entry *it = out->entries; it != out->entries + out->count; it++) {
        out->leaves += it->info.kind == TDICT_LEAF;
        out->bytes += it->bytes;
    }
    return true;
}

void close_source(source *self)
{
    for (size_t i = 0; i < self->count; i++)
        free_entry(&self->entries[i]);
    free(self->entries);
    tdict_string_free(self->metadata);
    tdict_release(self->td);
}
