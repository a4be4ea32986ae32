/* What must hold, whatever is in a file. */
#include "base/crc32.h"
#include "base/utf8.h"
#include "dict/core/handle.h"
#include "fuzz.h"
#include "io/codec/json.h"
#include "io/fs.h"
#include "replay/draw.h"

#include <fcntl.h>
#include <string.h>
#include <tdict/tdict.h>

#define SUCCEEDS(call) EXPECT((call) == TDICT_OK, "%s: %s", #call, tdict_last_error())

static uint32_t choose(trial *self, uint32_t count)
{
    uint32_t chosen = self->choice % count;
    self->choice /= count;
    return chosen;
}

static bool is_accepted(const trial *self, tdict_status status, const void *result)
{
    EXPECT(!status == !!result, "%s came with the result %p", tdict_status_name(status), result);
    EXPECT(!status || strstr(tdict_last_error(), self->path), "no file is named in: %s",
           tdict_last_error());
    return !status;
}

/* Reading a whole dict */

static uint32_t mix_text(uint32_t crc, const char *text)
{
    return text ? tdi_crc32(crc, text, strlen(text) + 1) : ~crc;
}

static uint32_t digest(const tdict *td, bool *damaged);

static uint32_t digest_entry(const tdict *td, tdict_key key, bool *damaged)
{
    tdict_entry_info info;
    uint32_t crc = 0;
    SUCCEEDS(tdict_describe(td, key, &info));
    if (info.kind == TDICT_NESTED) {
        TDI_AUTO_DICT tdict *nested = NULL;
        SUCCEEDS(tdict_get_dict(td, key, &nested));
        crc = digest(nested, damaged);
    } else if (info.kind == TDICT_LEAF) {
        /* A small file can give an unbatched leaf any number of rows. */
        if (tdi_numel(tdi_shape_of(info.rank, info.shape)) < 1 << 24)
            SUCCEEDS(tdict_checksum(td, key, &crc));
        crc = mix_text(crc, tdict_dtype_name(info.dtype));
        crc = tdi_crc32(crc, info.shape, (size_t)info.rank * sizeof *info.shape);
    } else {
        /* A native file's cells are checked only when they are read. */
        char *json;
        *damaged |= tdict_get_json(td, key, &json) != TDICT_OK;
        crc = mix_text(crc, json);
        tdict_string_free(json);
    }
    return tdi_crc32(crc, key.parts[0], key.lengths[0]);
}

/* A checksum of everything but the order of the keys, which not every format keeps. */
static uint32_t digest(const tdict *td, bool *damaged)
{
    tdict_shape batch = tdict_batch_size(td);
    int stack_dim = tdict_stack_dim(td);
    uint32_t crc = (uint32_t)stack_dim;
    for (int d = 0; d < batch.rank; d++)
        crc = mix_text(tdi_crc32(crc, &batch.dims[d], sizeof *batch.dims), tdict_dim_name(td, d));
    if (stack_dim >= 0) {
        for (int64_t i = 0; i < batch.dims[stack_dim]; i++) {
            TDI_AUTO_DICT tdict *member = NULL;
            SUCCEEDS(tdict_member(td, i, &member));
            crc = tdi_crc32(crc, &(uint32_t){digest(member, damaged)}, sizeof crc);
        }
        return crc;
    }
    tdict_key_list *keys;
    SUCCEEDS(tdict_keys(td, 0, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++)
        crc += digest_entry(td, tdict_key_list_at(keys, i), damaged);
    tdict_key_list_release(keys);
    return crc;
}

static char *structure_of(const tdict *td)
{
    char *text;
    SUCCEEDS(tdict_to_string(td, &text));
    return text;
}

static void expect_same(const tdict *found, const tdict *expected, const char *what)
{
    bool damaged = false;
    EXPECT(digest(found, &damaged) == digest(expected, &damaged), "%s gave\n%s\ninstead of\n%s",
           what, structure_of(found), structure_of(expected));
}

/* Dicts */

/* Taking a part while opening is the same as taking it from `whole`, which may be NULL. */
static void open_part(trial *self, const tdict *whole)
{
    static const uint32_t flags[] = {TDICT_SKIP_PICKLES, TDICT_VERIFY, TDICT_STRUCTURE_ONLY, 0};
    tdict_key_list *keys = NULL;
    tdict_key key = TDICT_KEY("obs");
    if (whole)
        SUCCEEDS(tdict_keys(whole, TDICT_INCLUDE_NESTED, &keys));
    if (keys && tdict_key_list_size(keys))
        key = tdict_key_list_at(keys, self->choice % tdict_key_list_size(keys));
    char *metadata;
    tdict_open_opts opts = {.struct_size = sizeof opts, .metadata = &metadata};
    opts.access = (tdict_access)choose(self, 3);
    opts.flags = flags[choose(self, TDI_COUNT(flags))];
    opts.key_count = choose(self, 2);
    opts.keys = opts.key_count ? &key : NULL;
    opts.rows = choose(self, 3);
    opts.first_row = opts.rows ? choose(self, 2) : 0;
    opts.max_memory = choose(self, 2);
    TDI_AUTO_DICT tdict *part = NULL;
    TDI_AUTO_DICT tdict *some_keys = NULL;
    TDI_AUTO_DICT tdict *some_rows = NULL;
    tdict_status status = tdict_open(self->path, &opts, &part);
    if (is_accepted(self, status, part) && opts.flags != TDICT_STRUCTURE_ONLY) {
        if (whole && opts.keys)
            SUCCEEDS(tdict_select(whole, &key, 1, 0, &some_keys));
        const tdict *expected = some_keys ? some_keys : whole;
        if (whole && opts.rows)
            SUCCEEDS(tdict_index(expected, TDICT_RANGE(opts.first_row, opts.first_row + opts.rows),
                                 &some_rows));
        if (whole)
            expect_same(part, some_rows ? some_rows : expected, "opening a part");
        else
            digest(part, &(bool){false});
    }
    if (part)
        tdict_string_free(structure_of(part));
    tdict_string_free(metadata);
    tdict_key_list_release(keys);
}

static bool has_empty_list(const tdict *td)
{
    tdict_key_list *keys;
    bool found = false;
    SUCCEEDS(tdict_keys(td, TDICT_INCLUDE_NESTED, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_entry_info entry;
        found |= !tdict_describe(td, tdict_key_list_at(keys, i), &entry) && entry.per_element &&
                 !tdi_numel(tdi_shape_of(entry.rank, entry.shape));
    }
    tdict_key_list_release(keys);
    return found;
}

/* A format keeps all of a dict or refuses it. */
static void save_and_reopen(const trial *self, const tdict *td, tdict_format format)
{
    tdict_status status =
        tdict_save(td, self->spare_path, TDICT_OPTS(tdict_save_opts, .format = format));
    if (status == TDICT_E_UNSUPPORTED || status == TDICT_E_LIMIT)
        return;
    EXPECT(!status, "saving as %s: %s", tdict_format_name(format), tdict_last_error());
    TDI_AUTO_DICT tdict *copy = NULL;
    EXPECT(!tdict_open(self->spare_path, TDICT_OPTS(tdict_open_opts, .flags = TDICT_VERIFY), &copy),
           "reopening as %s: %s", tdict_format_name(format), tdict_last_error());
    /* tensordict's formats have no stack of no values, and give one null for it. */
    if (format == TDICT_FORMAT_NATIVE || format == TDICT_FORMAT_LZ4 || !has_empty_list(td))
        expect_same(copy, td, tdict_format_name(format));
}

bool try_dict(trial *self)
{
    tdict_format format = TDICT_FORMAT_NATIVE + choose(self, TDICT_FORMAT_LZ4);
    TDI_AUTO_DICT tdict *td = NULL;
    tdict_status status = tdict_open(self->path, NULL, &td);
    if (is_accepted(self, status, td)) {
        bool damaged = false;
        digest(td, &damaged);
        if (!damaged)
            save_and_reopen(self, td, format);
    }
    open_part(self, td);
    return !status;
}

/* Replay buffers */

static void sample_and_edit(tdict_replay *replay, tdict_sample_opts opts)
{
    enum { ROWS = 2 };
    int64_t ids[ROWS] = {0};
    float weights[ROWS];
    opts.ids = ids;
    opts.weights = weights;
    const int64_t shape[] = {1, ROWS};
    int dims = tdi_leading_dims(opts.sampler);
    TDI_AUTO_DICT tdict *batch = NULL;
    TDI_AUTO_DICT tdict *rows = NULL;
    if (!tdict_replay_new_batch(replay, (tdict_shape){dims, shape + 2 - dims}, NULL, &opts, &batch))
        (void)tdict_replay_sample(replay, batch, &opts, 0);
    if (tdict_replay_new_batch(replay, TDICT_SHAPE(ROWS), NULL, NULL, &rows) || tdict_zero_(rows))
        return;
    (void)tdict_replay_read(replay, (const int64_t[ROWS]){1, 0}, rows, 0, 0, ids, &(int64_t){0});
    (void)tdict_replay_write(replay, ids, rows, TDICT_BY_ID, 0, NULL);
    (void)tdict_replay_set_priorities(replay, ids, (const float[ROWS]){3, 0}, ROWS);
    (void)tdict_replay_extend(replay, rows, 0, NULL);
}

/* Damaged stamps or priorities may make any of this fail, but not crash or hang. */
static void use_and_release(trial *self, tdict_replay *replay)
{
    tdict_sampler sampler = (tdict_sampler)choose(self, TDI_SAMPLER_COUNT);
    const tdict_key mask = TDICT_KEY("is_real");
    tdict_sample_opts opts = {.struct_size = sizeof opts,
                              .sampler = sampler,
                              .beta = tdi_draws_by_priority(sampler),
                              .mask_key = sampler > TDICT_SAMPLE_UNIFORM ? mask : TDICT_ROOT};
    digest(tdict_replay_data(replay), &(bool){false});
    sample_and_edit(replay, opts);
    const tdict_window around = {.key = TDICT_KEY("around"),
                                 .source = tdict_key_list_at(replay->leaves, 0),
                                 .start = -2,
                                 .length = 5};
    opts.windows = TDICT_OPTS(tdict_window_opts, .windows = &around, .window_count = 1);
    sample_and_edit(replay, opts);
    opts.windows = NULL;
    sample_and_edit(replay, opts);
    tdict_replay_release(replay);
}

/* A small checkpoint may rightly be of a buffer of any capacity, which loading would reserve. */
static bool is_of_a_large_buffer(const char *path)
{
    TDI_AUTO_RING tdict_replay *saved = NULL;
    return !tdi_open_checkpoint(path, &saved) && saved->capacity > 1 << 12;
}

bool try_replay(trial *self)
{
    if (is_of_a_large_buffer(self->path))
        return false;
    tdict_replay *replay;
    tdict_status loading = tdict_replay_load(self->path, NULL, &replay);
    if (is_accepted(self, loading, replay))
        use_and_release(self, replay);
    tdict_status opening = tdict_replay_open(self->path, &replay);
    if (is_accepted(self, opening, replay))
        use_and_release(self, replay);
    return !loading;
}

/* JSON */

/* From a copy with nothing after it, as in a mapped file. */
typedef tdict_status parse_fn(const char *text, size_t length, int64_t *budget, tdi_json **out);

static tdict_status respell(parse_fn *parse, const tdi_buffer *text, tdi_buffer *out)
{
    TDI_AUTO_FREE char *exact = malloc(TDI_MAX(text->size, 1));
    TDI_AUTO_JSON tdi_json *value = NULL;
    EXPECT(exact, "no memory for the text");
    memcpy(exact, text->data, text->size);
    TDI_TRY(parse(exact, text->size, &(int64_t){TDI_STRUCTURE_BUDGET}, &value));
    tdi_json_print(value, out);
    return tdi_buffer_status(out);
}

/* Values are compared by their spelling, so that must not drift. */
bool try_json(trial *self)
{
    TDI_BUFFER(text);
    TDI_BUFFER(once);
    TDI_BUFFER(twice);
    TDI_BUFFER(by_members);
    SUCCEEDS(tdi_read_file(AT_FDCWD, self->path, TDI_MAX_JSON_BYTES, &text));
    tdict_status status = respell(tdi_json_parse_within, &text, &once);
    EXPECT(respell(tdi_json_parse_repetitive, &text, &by_members) == status,
           "only one way of parsing takes %s", text.data);
    if (status)
        return false;
    EXPECT(strcmp(once.data, by_members.data) == 0, "%s is also read as %s", once.data,
           by_members.data);
    EXPECT(tdi_utf8_valid(once.data, once.size), "this is not UTF-8: %s", once.data);
    SUCCEEDS(respell(tdi_json_parse_within, &once, &twice));
    EXPECT(strcmp(once.data, twice.data) == 0, "%s became %s", once.data, twice.data);
    return true;
}
