/* A replay buffer is shown as its complete rows, and not as the memory that it is stored in. */
#include "tool.h"

#include <sys/stat.h>

/* How long to wait for a row that is being written, in seconds. */
#define ROW_TIMEOUT 1.0

#define DATA TDICT_KEY("data")

/* Opening another format only to find that it is no buffer could take long. */
bool is_native_file(const char *path)
{
    static const char magic[] = "\x89TDICT\r\n";
    char start[sizeof magic] = {0};
    struct stat kind;
    FILE *file = stat(path, &kind) == 0 && S_ISREG(kind.st_mode) ? fopen(path, "rb") : NULL;
    if (!file)
        return false;
    bool is = fread(start, sizeof magic - 1, 1, file) == 1 && strcmp(start, magic) == 0;
    fclose(file);
    return is;
}

tdict_replay *open_replay(const char *path)
{
    tdict *whole = NULL;
    tdict_replay *replay = NULL;
    const char *segment = segment_in(path);
    if (segment ? !tdict_attach(segment, TDICT_READ_ONLY, &whole)
                : is_native_file(path) && !tdict_open(path, NULL, &whole))
        if (tdict_replay_from_dict(whole, &replay) == TDICT_E_NO_MEMORY)
            quit(failure_status, "%s", tdict_last_error());
    tdict_release(whole);
    return replay;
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

/* `ring` is a view of the rows from `first` on, with the keys that are wanted. Without `copies`,
 * the whole rows are only counted, and the result has their structure but not their values. */
static tdict *whole_rows(const tdict_replay *replay, const tdict *ring, int64_t first, bool copies)
{
    int64_t rows = tdict_batch_size(ring).dims[0], count;
    int64_t *positions = reallocate(NULL, (size_t)rows, sizeof *positions);
    for (int64_t i = 0; i < rows; i++)
        positions[i] = first + i;
    tdict *copy, *whole;
    if (copies)
        MUST(tdict_empty_like(ring, tdict_batch_size(ring),
                              tdict_bytes(ring) > MAX_MEMORY ? TDICT_IN_FILE(NULL) : TDICT_IN_HEAP,
                              &copy));
    else
        MUST(tdict_new(tdict_batch_size(ring), &copy));
    MUST(tdict_replay_read(replay, positions, copy, TDICT_SKIP_MISSING, ROW_TIMEOUT, NULL, &count));
    MUST(tdict_index(copies ? copy : ring, TDICT_RANGE(0, count), &whole));
    tdict_release(copy);
    free(positions);
    return whole;
}

tdict_status read_replay(const request *asked, const tdict_replay *replay, bool needs_numbers,
                         tdict **out)
{
    int64_t size = tdict_replay_size(replay);
    int64_t first = asked->has_rows ? clamp(asked->first_row, size) : 0;
    int64_t end = asked->has_rows ? clamp(asked->end_row, size) : size;
    tdict *ring;
    MUST(tdict_index(tdict_replay_data(replay), TDICT_RANGE(first, end), &ring));
    *out = as_data(ring);
    if (asked->key_count) {
        tdict *all = *out;
        tdict_status status = tdict_select(all, asked->keys, asked->key_count, 0, out);
        tdict_release(all);
        if (status)
            return status;
    }
    bool copies = needs_numbers || (asked->json && tdict_has_non_tensors(*out));
    if (!copies && tdict_replay_first_gap(replay) < 0)
        return TDICT_OK;
    MUST(tdict_get_dict(*out, DATA, &ring));
    tdict_release(*out);
    *out = as_data(whole_rows(replay, ring, first, copies));
    tdict_release(ring);
    return TDICT_OK;
}
