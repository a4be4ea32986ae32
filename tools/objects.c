/* The figures of what processes share: segments, pools, and replay buffers in files. They are
 * copied out and the object is let go, so nothing is held while the command prints or sleeps. */
#include "tool.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

static void add_figure(object *self, const char *name, figure_type type, double value)
{
    self->figures[self->figure_count++] = (figure){name, type, value, NAN};
}

#define ADD(name, type, value) add_figure(self, name, type, (double)(value))

static tdict_status read_buffer(object *self, int fd)
{
    tdict *whole;
    tdict_replay *replay = NULL;
    tdict_status status = tdict_attach_fd(fd, TDICT_READ_ONLY, &whole);
    if (!status && !(status = tdict_replay_from_dict(whole, &replay))) {
        int64_t size = tdict_replay_size(replay), capacity = tdict_replay_capacity(replay);
        ADD("rows", LEVEL, size);
        ADD("capacity", CAPACITY, capacity);
        ADD("added", COUNTER, tdict_replay_added(replay));
        ADD("sampled", COUNTER, tdict_replay_sampled(replay));
        self->fill = (double)size / (double)capacity;
    }
    tdict_replay_release(replay);
    tdict_release(whole);
    return status;
}

static tdict_status read_queue(object *self, int fd)
{
    tdict_queue *queue;
    tdict_queue_info info = {.struct_size = sizeof info};
    tdict_status status = tdict_queue_attach_fd(fd, TDICT_READ_ONLY, &queue);
    if (!status && !(status = tdict_queue_describe(queue, &info))) {
        ADD("items", LEVEL, info.ready);
        ADD("capacity", CAPACITY, info.capacity);
        ADD("put", COUNTER, info.put);
        ADD("got", COUNTER, info.got);
        ADD("redelivered", LEVEL, info.redelivered);
        ADD("reserved", LEVEL, info.reserved);
        ADD("acquired", LEVEL, info.acquired);
        ADD("closed", FLAG, info.closed);
        self->fill = ((double)info.ready + (double)info.reserved + (double)info.acquired) /
                     (double)info.capacity;
    }
    tdict_queue_release(queue);
    return status;
}

static tdict_status read_board(object *self, int fd)
{
    tdict_board *board;
    tdict_status status = tdict_board_attach_fd(fd, TDICT_READ_ONLY, &board);
    if (!status)
        ADD("version", COUNTER, tdict_board_version(board));
    tdict_board_release(board);
    return status;
}

static object new_object(const char *name, object_kind kind, const char *state)
{
    return (object){
        .name = copy_text(name), .kind = kind, .state = state, .fill = NAN, .read_at = seconds()};
}

/* Takes the descriptor over. */
static object read_object(const char *name, const char *state, int fd)
{
    object self = new_object(name, DICT, state);
    struct stat file = {0};
    fstat(fd, &file);
    self.id = file.st_ino;
    self.bytes = file.st_blocks * S_BLKSIZE;
    tdict_segment_kind kind;
    tdict_status status = tdict_segment_kind_of(fd, &kind);
    if (!status && kind == TDICT_REPLAY_SEGMENT)
        self.kind = REPLAY_BUFFER, status = read_buffer(&self, fd);
    else if (!status && kind == TDICT_QUEUE_SEGMENT)
        self.kind = QUEUE, status = read_queue(&self, fd);
    else if (!status && kind == TDICT_BOARD_SEGMENT)
        self.kind = BOARD, status = read_board(&self, fd);
    if (status) {
        self.kind = UNREADABLE;
        self.error = copy_text(tdict_last_error());
    }
    close(fd);
    return self;
}

static void add_work(object *self, const tdict_worker_info *work)
{
    ADD("tasks", COUNTER, work->tasks);
    ADD("busy_seconds", SECONDS, work->busy_seconds);
    ADD("restarts", LEVEL, work->restarts);
}

static object read_worker(const tdict_pool_info *pool, int number)
{
    const tdict_worker_info *info = pool->workers[number];
    object self = new_object(pool->name, WORKER, tdict_worker_state_name(info->state));
    self.number = number;
    self.pid = info->pid;
    add_work(&self, info);
    return self;
}

static object read_pool(const tdict_pool_info *info)
{
    object pool = new_object(info->name, POOL, info->owner_is_stopped ? "stopped" : "in use");
    pool.id = info->id;
    pool.bytes = info->bytes;
    pool.pid = info->owner;
    pool.worker_count = (size_t)info->worker_count;
    pool.workers = reallocate(NULL, pool.worker_count, sizeof *pool.workers);
    tdict_worker_info total = {0};
    int alive = 0, busy = 0;
    for (int i = 0; i < info->worker_count; i++) {
        const tdict_worker_info *it = info->workers[i];
        pool.workers[i] = read_worker(info, i);
        alive += it->state != TDICT_WORKER_DEAD && it->state != TDICT_WORKER_VACANT;
        busy += it->state == TDICT_WORKER_BUSY;
        total.tasks += it->tasks;
        total.busy_seconds += it->busy_seconds;
        total.restarts += it->restarts;
    }
    add_figure(&pool, "workers", LEVEL, info->worker_count);
    add_figure(&pool, "alive", LEVEL, alive);
    add_figure(&pool, "busy", LEVEL, busy);
    add_work(&pool, &total);
    return pool;
}

static void free_object(object *self)
{
    for (size_t i = 0; i < self->worker_count; i++)
        free_object(&self->workers[i]);
    free(self->workers);
    free(self->name);
    free(self->error);
}

bool is_called(const char *name, const char *pattern)
{
    const char *wanted = segment_in(pattern) ? segment_in(pattern) : pattern;
    return strcmp(name, wanted) == 0 || strcmp(name, wanted + (*wanted == '/')) == 0 ||
           fnmatch(wanted, name, 0) == 0;
}

typedef struct search {
    char *const *patterns;
    int pattern_count;
    object_list found;
} search;

static bool is_wanted(const search *self, const char *name)
{
    bool wanted = !self->pattern_count;
    for (int i = 0; i < self->pattern_count; i++)
        wanted |= is_called(name, self->patterns[i]);
    return wanted;
}

static void append(object_list *list, object it)
{
    list->objects = reallocate(list->objects, list->count, sizeof it);
    list->objects[list->count++] = it;
}

/* One that cannot be opened has been removed since it was listed. */
static void visit_segment(const tdict_segment_info *segment, void *context)
{
    search *self = context;
    int fd;
    if (is_wanted(self, segment->name) && !tdict_shm_observe(segment->name, &fd))
        append(&self->found, read_object(segment->name, segment->in_use ? "in use" : "dead", fd));
}

static void visit_pool(const tdict_pool_info *pool, void *context)
{
    search *self = context;
    if (is_wanted(self, pool->name))
        append(&self->found, read_pool(pool));
}

static void visit_file(object_list *list, const char *path)
{
    int fd = !segment_in(path) && is_native_file(path) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd >= 0)
        append(list, read_object(path, "file", fd));
}

static int by_kind_and_name(const void *left, const void *right)
{
    const object *a = left, *b = right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(a->name, b->name);
}

object_list find_objects(char *const *patterns, int count)
{
    search self = {.patterns = patterns, .pattern_count = count};
    MUST(tdict_shm_list(visit_segment, &self));
    MUST(tdict_pool_list(visit_pool, &self));
    for (int i = 0; i < count; i++)
        visit_file(&self.found, patterns[i]);
    if (self.found.count)
        qsort(self.found.objects, self.found.count, sizeof(object), by_kind_and_name);
    return self.found;
}

static void visit_pool_of_that_name(const tdict_pool_info *pool, void *context)
{
    search *self = context;
    if (strcmp(pool->name, segment_in(self->patterns[0])) == 0)
        append(&self->found, read_pool(pool));
}

object_list object_at(const char *path)
{
    search self = {.patterns = (char *const *)&path};
    int fd;
    if (!segment_in(path))
        visit_file(&self.found, path);
    else if (!tdict_shm_observe(segment_in(path), &fd))
        append(&self.found, read_object(segment_in(path), NULL, fd));
    else
        MUST(tdict_pool_list(visit_pool_of_that_name, &self));
    return self.found;
}

void free_objects(object_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free_object(&list->objects[i]);
    free(list->objects);
    *list = (object_list){0};
}

/* A counter goes back if a buffer is cleared or restored, or a dead worker's last task is dropped.
 */
static void find_own_rates(object *now, const object *before)
{
    for (size_t i = 0; i < now->figure_count; i++)
        now->figures[i].rate = fmax(now->figures[i].value - before->figures[i].value, 0) /
                               (now->read_at - before->read_at);
    for (size_t i = 0; i < MIN(now->worker_count, before->worker_count); i++)
        find_own_rates(&now->workers[i], &before->workers[i]);
}

void find_rates(object_list *now, const object_list *before)
{
    for (size_t i = 0; before->count && i < now->count; i++) {
        object *it = &now->objects[i];
        const object *was =
            bsearch(it, before->objects, before->count, sizeof *it, by_kind_and_name);
        if (was && was->id == it->id)
            find_own_rates(it, was);
    }
}
