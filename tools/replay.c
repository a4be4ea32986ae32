/* A replay buffer is shown as its complete rows, and not as the memory that it is stored in. */
#include "tool.h"

#include <sys/stat.h>

/* How long to wait for a row that is being written, in seconds. */
#define ROW_TIMEOUT 1.0

#define DATA TDICT_KEY("data")

/* Opening another format only to find that it is no buffer could take long. */
static bool starts_with(const char *path, const char *magic)
{
    char start[16] = {0};
    struct stat kind;
    FILE *file = stat(path, &kind) == 0 && S_ISREG(kind.st_mode) ? fopen(path, "rb") : NULL;
    if (!file)
        return false;
    bool does = fread(start, strlen(magic), 1, file) == 1 && strcmp(start, magic) == 0;
    fclose(file);
    return does;
}

bool is_native_file(const char *path)
{
    return starts_with(path, "\x89TDICT\r\n");
}

/* A buffer has to be mapped, so a compressed checkpoint is unpacked into a temporary file. */
static bool unpack_checkpoint(const char *path, tdict **out)
{
    tdict *structure = NULL, *values = NULL;
    bool is_one =
        starts_with(path, "\x5d\x2a\x4d\x18") &&
        !tdict_open(path, TDICT_OPTS(tdict_open_opts, .flags = TDICT_STRUCTURE_ONLY), &structure) &&
        tdict_contains(structure, TDICT_KEY("control")) &&
        tdict_contains(structure, TDICT_KEY("stamps")) &&
        !tdict_open(path,
                    TDICT_OPTS(tdict_open_opts, .flags = TDICT_VERIFY, .max_memory = MAX_MEMORY),
                    &values);
    if (is_one)
        MUST(tdict_clone(values, TDICT_IN_FILE(NULL), out));
    tdict_release(values);
    tdict_release(structure);
    return is_one;
}

tdict_replay *open_replay(const char *path)
{
    tdict *whole = NULL;
    tdict_replay *replay = NULL;
    const char *segment = segment_in(path);
    if (segment                ? !tdict_attach(segment, TDICT_READ_ONLY, &whole)
        : is_native_file(path) ? !tdict_open(path, NULL, &whole)
                               : unpack_checkpoint(path, &whole))
        if (tdict_replay_from_dict(whole, &replay) == TDICT_E_NO_MEMORY)
            quit(failure_status, "%s", tdict_last_error());
    tdict_release(whole);
    return replay;
}

const char *replay_format_name(const char *path)
{
    return segment_in(path) ? "segment" : is_native_file(path) ? "native" : "lz4";
}

/* A dict of one entry, "data", with the batch size of `rows`. It takes them over. */
static tdict *as_data(tdict *rows)
{
    tdict *root;
    MUST(tdict_new(tdict_batch_size(rows), &root));
    MUST(tdict_set_dict(root, DATA, rows));
    tdict_release(rows);
    return root;
}

/* A bound of a slice, as in Python. */
static int64_t clamp(int64_t position, int64_t size)
{
    position += position < 0 ? size : 0;
    return position < 0 ? 0 : MIN(position, size);
}

/* The model's batch size, with `rows` as its first dim. */
static tdict_shape batch_of(const tdict *model, int64_t rows, int64_t dims[TDICT_MAX_RANK])
{
    tdict_shape batch = tdict_batch_size(model);
    for (int d = 0; d < batch.rank; d++)
        dims[d] = d ? batch.dims[d] : rows;
    return (tdict_shape){batch.rank, dims};
}

#define BATCH_OF(model, rows) batch_of(model, rows, (int64_t[TDICT_MAX_RANK]){0})

/* Fill the front of `out` with the whole rows among those from `first` on, and count them. */
static int64_t read_whole_rows(const tdict_replay *replay, int64_t first, tdict *out)
{
    int64_t rows = tdict_batch_size(out).dims[0], count;
    int64_t *positions = reallocate(NULL, (size_t)rows, sizeof *positions);
    for (int64_t i = 0; i < rows; i++)
        positions[i] = first + i;
    MUST(tdict_replay_read(replay, positions, out, TDICT_SKIP_MISSING, ROW_TIMEOUT, NULL, &count));
    free(positions);
    return count;
}

static tdict *copy_whole_rows(const tdict_replay *replay, const tdict *model, int64_t first,
                              int64_t rows)
{
    tdict *row, *copy, *whole;
    MUST(tdict_empty_like(model, BATCH_OF(model, 1), NULL, &row));
    bool is_large = rows && tdict_bytes(row) > MAX_MEMORY / rows;
    MUST(tdict_empty_like(model, BATCH_OF(model, rows),
                          is_large ? TDICT_IN_FILE(NULL) : TDICT_IN_HEAP, &copy));
    MUST(tdict_index(copy, TDICT_RANGE(0, read_whole_rows(replay, first, copy)), &whole));
    tdict_release(copy);
    tdict_release(row);
    return whole;
}

static tdict_status check_non_tensors(const tdict *rows)
{
    tdict_key_list *keys;
    tdict_status status = TDICT_OK;
    MUST(tdict_keys(rows, TDICT_INCLUDE_NESTED, &keys));
    for (size_t i = 0; !status && i < tdict_key_list_size(keys); i++) {
        tdict_entry_info it;
        char *json = NULL;
        MUST(tdict_describe(rows, tdict_key_list_at(keys, i), &it));
        if (it.kind == TDICT_NON_TENSOR)
            status = tdict_get_json(rows, tdict_key_list_at(keys, i), &json);
        tdict_string_free(json);
    }
    tdict_key_list_release(keys);
    return status;
}

/* A part at a time, since frame stacks take many times their room once they are put together. */
tdict_status verify_replay(const tdict_replay *replay, int64_t *bytes, int64_t *lost_rows)
{
    tdict_status status = TDICT_OK;
    int64_t size = tdict_replay_size(replay);
    *bytes = *lost_rows = 0;
    for (int64_t first = 0, rows = 1; !status && first < size;) {
        tdict *some = copy_whole_rows(replay, tdict_replay_data(replay), first, rows);
        status = check_non_tensors(some);
        *bytes += tdict_bytes(some);
        *lost_rows += rows - tdict_batch_size(some).dims[0];
        first += rows;
        bool is_small = tdict_bytes(some) < MAX_MEMORY / 4 && rows < BLOCK_ELEMENTS;
        rows = MIN(size - first, is_small ? 2 * rows : rows);
        tdict_release(some);
    }
    return status;
}

/* The structure that copy_whole_rows() would give, with values that mean nothing. */
static tdict *outline_whole_rows(const tdict_replay *replay, const tdict *model, int64_t first,
                                 int64_t rows)
{
    tdict *keyless = NULL, *row = NULL, *outline;
    if (tdict_replay_first_gap(replay) >= 0) {
        MUST(tdict_new(BATCH_OF(model, rows), &keyless));
        rows = read_whole_rows(replay, first, keyless);
    }
    if (tdict_batch_size(model).dims[0] >= rows) {
        MUST(tdict_index(model, TDICT_RANGE(0, rows), &outline));
    } else { /* the model of a buffer with frame stacks has no rows */
        MUST(tdict_empty_like(model, BATCH_OF(model, 1), NULL, &row));
        MUST(tdict_expand(row, BATCH_OF(model, rows), &outline));
    }
    tdict_release(keyless);
    tdict_release(row);
    return outline;
}

tdict_status read_replay(const request *asked, const tdict_replay *replay, bool needs_numbers,
                         tdict **out)
{
    int64_t size = tdict_replay_size(replay);
    int64_t first = asked->has_rows ? clamp(asked->first_row, size) : 0;
    int64_t end = asked->has_rows ? clamp(asked->end_row, size) : size;
    tdict *model;
    MUST(tdict_index(tdict_replay_data(replay), TDICT_RANGE(0, TDICT_END), &model));
    *out = as_data(model);
    if (asked->key_count) {
        tdict *all = *out;
        tdict_status status = tdict_select(all, asked->keys, asked->key_count, 0, out);
        tdict_release(all);
        if (status)
            return status;
    }
    bool copies = needs_numbers || (asked->json && tdict_has_non_tensors(*out));
    MUST(tdict_get_dict(*out, DATA, &model));
    tdict_release(*out);
    *out = as_data(
        (copies ? copy_whole_rows : outline_whole_rows)(replay, model, first, MAX(end - first, 0)));
    tdict_release(model);
    return TDICT_OK;
}
