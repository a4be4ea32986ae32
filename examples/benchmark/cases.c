/* What is timed, and how each result is checked. */
#include "tdbench.h"

#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE_ROWS = 200, MAX_STACKED_ROWS = 10000 };

void finish_with(work *w, tdict *result)
{
    if (w->keep_result)
        w->result = result;
    else
        tdict_release(result);
}

/* Setting up */

void take_rows(work *w, int64_t count)
{
    w->count = MIN(count, w->raw.rows);
    MUST(tdict_index(w->td, TDICT_RANGE(0, count), &w->part));
}

void remember_rows(work *w)
{
    w->row_hashes = allocate((size_t)w->raw.rows, sizeof *w->row_hashes);
    for (int64_t row = 0; row < w->raw.rows; row++)
        w->row_hashes[row] = hash_row(&w->raw, row);
}

static void row_as_view(work *w)
{
    w->count = 1;
    MUST(tdict_index(w->td, TDICT_AT(0), &w->part));
    remember_rows(w);
}

static void row_as_sub_dict(work *w)
{
    w->count = 1;
    MUST(tdict_sub(w->td, TDICT_AT(0), &w->part));
    remember_rows(w);
}

/* A new dict of each leaf's row 0. Sharing it must leave it aliasing the parent. */
static void row_built_by_hand(work *w)
{
    row_as_view(w);
    tdict *row = w->part;
    tdict_key_list *keys;
    MUST(tdict_keys(row, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    MUST(tdict_new(TDICT_NO_DIMS, &w->part));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_tensor *leaf;
        MUST(tdict_get(row, tdict_key_list_at(keys, i), &leaf));
        MUST(tdict_set(w->part, tdict_key_list_at(keys, i), leaf));
        tdict_tensor_release(leaf);
    }
    MUST(tdict_move_(w->part, TDICT_OPTS(tdict_place, .backing = w->backing)));
    tdict_key_list_release(keys);
    tdict_release(row);
}

static void rows_to_stack(work *w)
{
    take_rows(w, w->with->input ? MAX_STACKED_ROWS : w->raw.rows);
    remember_rows(w);
}

static void stack_zeroed_clones(work *w)
{
    w->rows = allocate((size_t)w->count, sizeof(tdict *));
    for (int64_t i = 0; i < w->count; i++) {
        MUST(tdict_index_copy(w->td, TDICT_AT(i), NULL, &w->rows[i]));
        MUST(tdict_zero_(w->rows[i]));
    }
    MUST(tdict_lazy_stack(w->rows, (size_t)w->count, 0, &w->other));
}

static int64_t large_rows(const work *w)
{
    return w->with->input ? w->raw.rows : (int64_t)LARGE_ROWS * w->with->scale;
}

static void leading_rows(work *w)
{
    take_rows(w, large_rows(w));
}

void make_other(work *w, int64_t rows)
{
    MUST(tdict_empty_like(w->td, TDICT_SHAPE(rows), NULL, &w->other));
    fill_with_noise(w->other, 2);
    w->raw_other = raw_of(w->other);
}

static void leading_sub_dict(work *w)
{
    w->count = MIN(large_rows(w), w->raw.rows);
    MUST(tdict_sub(w->td, TDICT_RANGE(0, large_rows(w)), &w->part));
    make_other(w, w->count);
    remember_rows(w);
}

static void all_rows(work *w)
{
    take_rows(w, w->raw.rows);
    remember_rows(w);
}

static void batch_buffer(work *w)
{
    make_other(w, GATHERED_ROWS);
    MUST(tdict_plan_new(w->other, w->td, 0, &w->plan));
}

static void heap_copy(work *w)
{
    w->count = w->raw.rows;
    MUST(tdict_clone(w->td, NULL, &w->other));
}

static char scratch[2048];

static int remove_path(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    (void)file;
    (void)kind;
    (void)walk;
    return remove(path);
}

void remove_scratch(void)
{
    if (*scratch)
        nftw(scratch, remove_path, 16, FTW_DEPTH | FTW_PHYS);
    *scratch = '\0';
}

static void save_as(work *w, tdict_format format)
{
    const char *temp = getenv("TMPDIR");
    if (w->backing == TDICT_SHM)
        temp = "/dev/shm";
    snprintf(scratch, sizeof scratch, "%s/tdbench-XXXXXX", temp && *temp ? temp : "/var/tmp");
    if (!mkdtemp(scratch))
        die("cannot create %s: %m", scratch);
    snprintf(w->path, sizeof w->path, "%s/saved", scratch);
    MUST(tdict_save(w->td, w->path, TDICT_OPTS(tdict_save_opts, .format = format)));
    w->count = w->raw.rows;
}

static void save_directory(work *w)
{
    save_as(w, TDICT_FORMAT_MEMMAP_DIR);
}

static void save_native(work *w)
{
    save_as(w, TDICT_FORMAT_NATIVE);
}

void release_work(work *w)
{
    end_queue(w);
    end_workers(w);
    end_embedding(w);
    end_training(w);
    for (int64_t i = 0; w->rows && i < w->count; i++)
        tdict_release(w->rows[i]);
    tdict_plan_release(w->plan);
    tdict_release(w->result);
    tdict_release(w->other);
    tdict_release(w->part);
    tdict_release(w->td);
    free(w->rows);
    free(w->row_hashes);
    free(w->raw.leaves);
    free(w->raw_other.leaves);
    remove_scratch();
}

/* The timed work */

static void view_row(work *w)
{
    tdict *row;
    MUST(tdict_index(w->td, TDICT_AT(0), &row));
    finish_with(w, row);
}

static void zero_part(work *w)
{
    MUST(tdict_zero_(w->part));
}

static void copy_into_part(work *w)
{
    MUST(tdict_copy_(w->part, w->other));
}

static void update_each_row(work *w)
{
    for (int64_t i = 0; i < w->count; i++)
        MUST(tdict_update_at_(w->td, w->rows[i], TDICT_AT(i), 0));
}

static void clone_part(work *w)
{
    tdict *copy;
    MUST(tdict_clone(w->part, NULL, &copy));
    finish_with(w, copy);
}

static void gather(work *w)
{
    tdict *batch;
    draw_rows(w);
    MUST(tdict_index_copy(w->td, TDICT_ROWS(w->drawn, GATHERED_ROWS), NULL, &batch));
    finish_with(w, batch);
}

static void gather_by_plan(work *w)
{
    draw_rows(w);
    MUST(tdict_plan_run(w->plan, NULL, w->drawn, GATHERED_ROWS));
    if (w->keep_result)
        w->result = tdict_retain(w->other);
}

static void clone_and_share(work *w)
{
    tdict *copy;
    MUST(tdict_clone(w->other, NULL, &copy));
    MUST(w->backing == TDICT_SHM ? tdict_share_memory_(copy, NULL) : tdict_memmap_(copy, NULL));
    finish_with(w, copy);
}

static void open_saved(work *w)
{
    tdict *opened;
    MUST(tdict_open(w->path, NULL, &opened));
    finish_with(w, opened);
}

/* Checking */

static bool result_is_row_0(work *w)
{
    tdict *with_dim;
    MUST(tdict_unsqueeze(w->result, 0, &with_dim));
    raw_dict row = raw_of(with_dim);
    bool aliases = row.count == w->raw.count && row.rows == 1;
    for (size_t i = 0; aliases && i < row.count; i++)
        aliases = row.leaves[i].data == w->raw.leaves[i].data;
    free(row.leaves);
    tdict_release(with_dim);
    return aliases;
}

static bool other_rows_unchanged(const work *w)
{
    for (int64_t row = w->count; row < w->raw.rows; row++)
        if (hash_row(&w->raw, row) != w->row_hashes[row])
            return false;
    return tdict_backing_of(w->part) == w->backing;
}

static bool part_is_zero(work *w)
{
    for (int64_t row = 0; row < w->count; row++)
        if (!row_is_zero(&w->raw, row))
            return false;
    return other_rows_unchanged(w);
}

static bool part_is_other(work *w)
{
    for (int64_t row = 0; row < w->count; row++)
        if (!rows_match(&w->raw, row, &w->raw_other, row))
            return false;
    return other_rows_unchanged(w);
}

static bool result_has_rows(const work *w, const int64_t *rows, int64_t count)
{
    raw_dict copy = raw_of(w->result);
    bool right = copy.rows == count && copy.leaves[0].data != w->raw.leaves[0].data;
    for (int64_t i = 0; right && i < count; i++)
        right = rows_match(&copy, i, &w->raw, rows ? rows[i] : i);
    free(copy.leaves);
    return right;
}

static bool result_is_part(work *w)
{
    return result_has_rows(w, NULL, w->count);
}

static bool result_is_drawn(work *w)
{
    return result_has_rows(w, w->drawn, GATHERED_ROWS);
}

/* tdict_fd() succeeds only if that one descriptor holds the whole dict. */
static bool result_is_one_arena(work *w)
{
    int fd;
    return result_is_part(w) && tdict_backing_of(w->result) == w->backing &&
           tdict_fd(w->result, &fd) == TDICT_OK;
}

#define VIEW .run = view_row, .verify = result_is_row_0
#define ZERO(how) .set_up = (how), .run = zero_part, .verify = part_is_zero
#define STACK(how)                                                                                 \
    .set_up = rows_to_stack, .prepare = stack_zeroed_clones, .run = (how), .verify = part_is_zero
#define CLONE .set_up = leading_rows, .run = clone_part, .verify = result_is_part
#define UPDATE .set_up = leading_sub_dict, .run = copy_into_part, .verify = part_is_other
#define GATHER(how)                                                                                \
    .set_up = batch_buffer, .run = (how), .floors = {floor_gather}, .verify = result_is_drawn
#define OPEN(how) .needs_name = true, .set_up = (how), .run = open_saved, .verify = result_is_part

const bench_case dict_cases[] = {
    {"view_row", "make and drop wide[0]", WIDE, VIEW},
    {"view_row_many", "the same on 900 leaves", MANY, VIEW},
    {"zero_row", "zero_ on wide[0]", WIDE, ZERO(row_as_view)},
    {"stack_copy", "narrow.copy_(lazy stack of its 100 rows)", NARROW, STACK(copy_into_part)},
    {"serial_update_at", "the same by 100 update_at_", NARROW, STACK(update_each_row)},
    {"clone_large", "clone and drop images[:200]", IMAGES, CLONE, .floors = {FLOORS(clone)}},
    {"update_large", "update_ of the sub-dict images[:200]", IMAGES, UPDATE,
     .floors = {FLOORS(update)}},
    {"zero_large", "images.zero_()", IMAGES, ZERO(all_rows), .floors = {FLOORS(zero)}},
    {"gather_small", "draw 256 rows of control into a new dict", CONTROL, GATHER(gather)},
    {"gather_small_plan", "the same into a kept dict, by a kept plan", CONTROL,
     GATHER(gather_by_plan)},
    {"gather_frames", "draw 256 rows of frames into a new dict", FRAMES, GATHER(gather)},
    {"share_many", "clone 900 leaves, and share or map the clone", MANY, .needs_name = true,
     .set_up = heap_copy, .run = clone_and_share, .verify = result_is_one_arena},
    {"open_many", "open and drop their memmap directory", MANY, OPEN(save_directory)},
    {"open_many_native", "open and drop their native file", MANY, OPEN(save_native)},
    {"fork_zero_built", "a child zeroes a dict built from row 0 of each leaf", WIDE, .forked = true,
     ZERO(row_built_by_hand)},
    {"fork_zero_sub", "a child zeroes row 0 as a sub-dict", WIDE, .forked = true,
     ZERO(row_as_sub_dict)},
    {"fork_zero_view", "a child zeroes row 0 as a view", WIDE, .forked = true, ZERO(row_as_view)},
    {"fork_stack_copy", "stack_copy in a child", NARROW, .forked = true, STACK(copy_into_part)},
    {"fork_serial_update_at", "serial_update_at in a child", NARROW, .forked = true,
     STACK(update_each_row)},
    {"fork_read", "clone_large in a child", IMAGES, .forked = true, CLONE},
    {"fork_write", "update_large in a child", IMAGES, .forked = true, UPDATE},
    {0},
};
