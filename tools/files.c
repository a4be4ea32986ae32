/* The commands that take a file as a whole: verify and convert. */
#include "tool.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

/* Every row has the same bytes of an unbatched leaf, so one row will do. */
static tdict_status read_leaf(const entry *it)
{
    tdict_term first[TDICT_MAX_RANK];
    tdict_array leaf;
    size_t dims = 0;
    if (it->bytes && tdict_peek(it->td, own_key(it), &leaf) == TDICT_OK)
        while ((int)dims < tdict_batch_size(it->td).rank && !leaf.strides[dims])
            first[dims++] = tdict_term_int(0);
    tdict *row = NULL;
    tdict_status status = dims ? tdict_index(it->td, (tdict_idx){dims, first}, &row) : TDICT_OK;
    if (!status)
        status = tdict_checksum(row ? row : it->td, own_key(it), &(uint32_t){0});
    tdict_release(row);
    return status;
}

static tdict_status read_everything(const source *from)
{
    tdict_status status = TDICT_OK;
    for (const entry *it = from->entries; !status && it != from->entries + from->count; it++) {
        char *json = NULL;
        if (it->info.kind == TDICT_LEAF)
            status = read_leaf(it);
        else if (it->info.kind == TDICT_NON_TENSOR)
            status = tdict_get_json(it->td, own_key(it), &json);
        tdict_string_free(json);
    }
    return status;
}

static void begin_verdict(const char *path, const char *format_name, int64_t bytes)
{
    print_escaped(stdout, path, strlen(path), AS_TEXT);
    printf(": OK (%s, %s; ", format_name, as_size(bytes).text);
}

/* It takes `replay` over. */
static bool verify_buffer(const request *asked, const char *path, tdict_replay *replay)
{
    int64_t bytes, lost_rows;
    bool whole = verify_replay(replay, &bytes, &lost_rows) == TDICT_OK;
    if (!whole) {
        warn("%s: %s", path, tdict_last_error());
    } else if (!asked->quiet) {
        begin_verdict(path, replay_format_name(path), bytes);
        printf("rows left out as torn or unfinished: %" PRId64 ")\n", lost_rows);
    }
    tdict_replay_release(replay);
    return whole;
}

static bool verify_one(const request *asked, const char *path)
{
    tdict_replay *replay = open_replay(path);
    if (replay)
        return verify_buffer(asked, path, replay);
    source from;
    if (!open_source(asked, path, TDICT_VERIFY, false, &from)) {
        warn("%s", tdict_last_error());
        return false;
    }
    bool whole = read_everything(&from) == TDICT_OK;
    bool summed = from.format == TDICT_FORMAT_TDZ || from.format == TDICT_FORMAT_NPZ ||
                  from.format == TDICT_FORMAT_LZ4;
    if (!whole) {
        warn("%s: %s", path, tdict_last_error());
    } else if (!asked->quiet) {
        begin_verdict(path, from.format_name, from.bytes);
        puts(summed ? "its checksums are right)" : "this format has no checksum of its values)");
    }
    close_source(&from);
    return whole;
}

int verify(const request *asked)
{
    bool whole = true;
    for (int i = 0; i < asked->path_count; i++)
        whole &= verify_one(asked, asked->paths[i]);
    return whole ? EXIT_SUCCESS : EXIT_FAILURE;
}

typedef struct progress_bar {
    double started, drawn;
} progress_bar;

static void draw_progress(int64_t done, int64_t total, void *context)
{
    static const char full[] = "##############################";
    progress_bar *bar = context;
    double now = seconds(), share = total ? (double)done / (double)total : 1;
    if (done < total && now - bar->drawn < 0.1)
        return;
    bar->drawn = now;
    fprintf(stderr, "\r[%-*.*s] %3.0f%% of %s, %s/s\033[K", (int)sizeof full - 1,
            (int)(share * (sizeof full - 1)), full, 100 * share, as_size(total).text,
            as_size((int64_t)((double)done / (now - bar->started + 1e-9))).text);
}

static tdict_format choose_format(const request *asked, const char *path)
{
    struct stat file;
    tdict_format format = asked->format ? asked->format : tdict_format_for_path(path);
    if (!format && stat(path, &file) == 0 && S_ISDIR(file.st_mode))
        format = TDICT_FORMAT_MEMMAP_DIR;
    if (!format)
        quit(EXIT_USAGE,
             "the ending of '%s' selects no format; give --format, or end a directory with /",
             path);
    if (asked->deflate && format != TDICT_FORMAT_NPZ && format != TDICT_FORMAT_TDZ)
        quit(EXIT_USAGE, "--deflate is for npz and tdz");
    if (asked->ragged && format != TDICT_FORMAT_MEMMAP_DIR && format != TDICT_FORMAT_TDZ)
        quit(EXIT_USAGE, "--ragged is for memmap and tdz");
    return format;
}

int convert(const request *asked)
{
    const char *path = asked->paths[1];
    tdict_format format = choose_format(asked, path);
    bool stays_whole = !asked->key_count && !asked->has_rows && asked->batch_dims < 0 &&
                       (format == TDICT_FORMAT_NATIVE || format == TDICT_FORMAT_LZ4);
    tdict_replay *replay = stays_whole ? open_replay(asked->paths[0]) : NULL;
    source from = {0};
    if (!replay && !open_source(asked, asked->paths[0], TDICT_VERIFY, false, &from))
        quit(failure_status, "%s", tdict_last_error());
    progress_bar bar = {.started = seconds()};
    unsigned flags = (asked->no_clobber ? TDICT_NO_REPLACE : 0) |
                     (asked->deflate ? TDICT_DEFLATE : 0) | (asked->ragged ? TDICT_AS_RAGGED : 0);
    const tdict_save_opts *opts = TDICT_OPTS(
        tdict_save_opts, .format = format, .flags = flags,
        .metadata = asked->drop_metadata && !replay ? "{}" : NULL,
        .progress = !asked->quiet && isatty(STDERR_FILENO) ? draw_progress : NULL, .context = &bar);
    tdict_status status =
        replay ? tdict_replay_save(replay, path, opts) : tdict_save(from.td, path, opts);
    if (bar.drawn)
        fputc('\n', stderr);
    MUST(status);
    tdict_replay_release(replay);
    close_source(&from);
    return EXIT_SUCCESS;
}
