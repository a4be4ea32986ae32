/* The ls command: a dict's structure, as a tree or as JSON. */
#include "tool.h"

static uint32_t checksum_of(const entry *leaf)
{
    uint32_t crc;
    MUST(tdict_checksum(leaf->td, own_key(leaf), &crc));
    return crc;
}

static bool has_dim_names(const entry *dict)
{
    bool named = false;
    for (int d = 0; d < dict->info.rank; d++)
        named |= tdict_dim_name(dict->td, d) != NULL;
    return named;
}

static void print_dim_names(FILE *out, const entry *dict)
{
    fputc('[', out);
    for (int d = 0; d < dict->info.rank; d++) {
        const char *name = tdict_dim_name(dict->td, d);
        fprintf(out, "%s%s", d ? ", " : "", name ? "" : "null");
        if (name)
            print_json_string(out, name, strlen(name));
    }
    fputc(']', out);
}

/* As a tree */

static void describe_dict(const entry *it)
{
    printf("%s ", tdict_stack_dim(it->td) < 0 ? "dict" : "lazy stack");
    print_shape(stdout, it->info.rank, it->info.shape);
    if (tdict_stack_dim(it->td) >= 0)
        printf(" along dim %d", tdict_stack_dim(it->td));
    if (has_dim_names(it)) {
        printf(" named ");
        print_dim_names(stdout, it);
    }
}

static void describe_non_tensor(const entry *it)
{
    enum { SHOWN_BYTES = 60 };
    char *json;
    if (it->info.per_element) {
        printf("non-tensor, a value for each of ");
        print_shape(stdout, it->info.rank, it->info.shape);
        return;
    }
    MUST(tdict_get_json(it->td, own_key(it), &json));
    size_t length = MIN(strlen(json), SHOWN_BYTES);
    while (continues_character(json[length]))
        length--;
    printf("non-tensor ");
    print_escaped(stdout, json, length, AS_JSON);
    printf("%s", json[length] ? "..." : "");
    tdict_string_free(json);
}

/* Print the last part of the key, indented, unless `out` is NULL. Returns its width in columns. */
static int print_name(FILE *out, const entry *it)
{
    char *name = format_key(own_key(it));
    int columns = 2 * (int)it->key.count;
    if (out)
        fprintf(out, "%*s%s", columns, "", name);
    columns += columns_of(name);
    free(name);
    return columns;
}

static void print_heading(const char *path, const char *format, const object *shared)
{
    print_escaped(stdout, path, strlen(path), AS_TEXT);
    printf(": %s, ", format);
    if (!shared || !shared->figure_count)
        return;
    if (strcmp(format, kind_name(shared->kind)) != 0)
        printf("%s, ", kind_name(shared->kind));
    print_figures(stdout, shared);
    printf("\n%s", shared->kind == REPLAY_BUFFER ? "complete rows: "
                   : shared->kind == QUEUE       ? "each item: "
                   : shared->kind == BOARD       ? "each version: "
                                                 : "");
}

static void print_tree(const request *asked, const source *from, const object *shared)
{
    enum { WIDEST_NAME = 56, TYPE_COLUMNS = 32 };
    const entry *root = from->entries, *end = root + from->count;
    int width = 0;
    for (const entry *it = root + 1; it != end; it++) {
        int columns = print_name(NULL, it);
        width = columns > width && columns <= WIDEST_NAME ? columns : width;
    }
    print_heading(from->path, from->format_name, shared);
    describe_dict(root);
    printf(", %zu %s, %s\n", from->leaves, from->leaves == 1 ? "leaf" : "leaves",
           as_size(from->bytes).text);
    for (const entry *it = root + 1; it != end; it++) {
        int columns = print_name(stdout, it);
        printf("%*s  ", columns < width ? width - columns : 0, "");
        if (it->info.kind == TDICT_LEAF) {
            columns = printf("%s ", tdict_dtype_name(it->info.dtype));
            columns += print_shape(stdout, it->info.rank, it->info.shape);
            printf("%*s %10s", columns < TYPE_COLUMNS ? TYPE_COLUMNS - columns : 0, "",
                   as_size(it->bytes).text);
            if (asked->checksum)
                printf("  crc32 %08" PRIx32, checksum_of(it));
        } else if (it->info.kind == TDICT_NON_TENSOR && from->is_model) {
            printf("non-tensor");
        } else {
            (it->info.kind == TDICT_NESTED ? describe_dict : describe_non_tensor)(it);
        }
        putchar('\n');
    }
    if (from->metadata) {
        printf("metadata: ");
        print_escaped(stdout, from->metadata, strlen(from->metadata), AS_JSON);
        putchar('\n');
    }
}

/* As JSON */

static void begin_item(FILE *out, tdict_key key, bool *any)
{
    fprintf(out, "%s\n    {\"key\": [", *any ? "," : "");
    for (size_t i = 0; i < key.count; i++) {
        fprintf(out, "%s", i ? ", " : "");
        print_json_string(out, key.parts[i], key.lengths[i]);
    }
    fprintf(out, "]");
    *any = true;
}

static void print_node(FILE *out, const source *from, const entry *it)
{
    int dim = tdict_stack_dim(it->td);
    fprintf(out, ", \"kind\": \"%s\", \"batch_size\": ", dim < 0 ? "dict" : "lazy_stack");
    print_shape(out, it->info.rank, it->info.shape);
    if (dim >= 0)
        fprintf(out, ", \"stack_dim\": %d, \"members\": %" PRId64, dim, it->info.shape[dim]);
    if (has_dim_names(it) || (dim < 0 && from->format == TDICT_FORMAT_CONSOLIDATED)) {
        fprintf(out, ", \"names\": ");
        print_dim_names(out, it);
    }
}

static void print_leaf(FILE *out, const request *asked, const entry *it)
{
    fprintf(out, ", \"dtype\": \"%s\", \"shape\": ", tdict_dtype_name(it->info.dtype));
    print_shape(out, it->info.rank, it->info.shape);
    if (asked->checksum)
        fprintf(out, ", \"crc32\": %" PRIu32, checksum_of(it));
}

static void print_non_tensor(FILE *out, const source *from, const entry *it)
{
    char *json = NULL;
    if (!from->is_model)
        MUST(tdict_get_json(it->td, own_key(it), &json));
    fprintf(out, ", \"per_element\": %s, \"value\": ", it->info.per_element ? "true" : "false");
    print_strict_json(out, json ? json : "null");
    tdict_string_free(json);
}

static void print_list(FILE *out, const request *asked, const source *from, const char *name,
                       tdict_entry_kind kind, bool keyless)
{
    bool any = false;
    fprintf(out, ",\n  \"%s\": [", name);
    for (const entry *it = from->entries; it != from->entries + from->count; it++) {
        if (it->info.kind != kind)
            continue;
        begin_item(out, keyless ? TDICT_ROOT : it->key, &any);
        if (kind == TDICT_NESTED)
            print_node(out, from, it);
        else if (kind == TDICT_LEAF)
            print_leaf(out, asked, it);
        else
            print_non_tensor(out, from, it);
        fputc('}', out);
    }
    fprintf(out, "%s]", any ? "\n  " : "");
}

static bool can_be_stacked(const tdict *stack, tdict_key key, tdict_entry_info *info)
{
    bool can = tdict_describe(stack, key, info) == TDICT_OK;
    for (int d = 0; can && d < info->rank; d++)
        can = info->shape[d] >= 0;
    return can;
}

/* For a checksum, each leaf is copied into a dense tensor, one at a time. */
static void print_stacked_leaves(FILE *out, const request *asked, const tdict *stack)
{
    tdict_key_list *keys;
    bool any = false;
    MUST(tdict_keys(stack, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    fprintf(out, ",\n  \"stacked_leaves\": [");
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        entry dense = {.key = tdict_key_list_at(keys, i)};
        tdict_tensor *copy = NULL;
        if (!can_be_stacked(stack, dense.key, &dense.info))
            continue;
        if (asked->checksum) {
            MUST(tdict_get_copy(stack, dense.key, &copy));
            MUST(tdict_new(TDICT_NO_DIMS, &dense.td));
            MUST(tdict_set(dense.td, own_key(&dense), copy));
        }
        begin_item(out, dense.key, &any);
        print_leaf(out, asked, &dense);
        fputc('}', out);
        tdict_tensor_release(copy);
        tdict_release(dense.td);
    }
    fprintf(out, "%s]", any ? "\n  " : "");
    tdict_key_list_release(keys);
}

static void print_json_heading(FILE *out, const char *path, const char *format,
                               const object *shared)
{
    fprintf(out, "{\n  \"format\": \"%s\",\n  \"path\": ", format);
    print_json_string(out, path, strlen(path));
    if (shared) {
        fprintf(out, ",\n  ");
        print_json_figures(out, shared, false);
    }
}

static void print_json(FILE *out, const request *asked, const source *from, const object *shared)
{
    const entry *root = from->entries;
    bool bare = (from->format == TDICT_FORMAT_SAFETENSORS || from->format == TDICT_FORMAT_NPY ||
                 from->format == TDICT_FORMAT_NPZ) &&
                !root->info.rank && from->count == from->leaves + 1;
    print_json_heading(out, from->path, from->format_name, shared);
    fprintf(out, ",\n  \"batch_size\": %s", bare ? "null" : "");
    if (!bare) {
        print_shape(out, root->info.rank, root->info.shape);
        print_list(out, asked, from, "nodes", TDICT_NESTED, false);
    }
    print_list(out, asked, from, "leaves", TDICT_LEAF,
               bare && from->format == TDICT_FORMAT_NPY &&
                   tdict_contains(from->td, TDICT_KEY(TDICT_NPY_KEY)));
    if (!bare)
        print_list(out, asked, from, "non_tensors", TDICT_NON_TENSOR, false);
    if (tdict_stack_dim(from->td) >= 0)
        print_stacked_leaves(out, asked, from->td);
    if (from->metadata || from->format == TDICT_FORMAT_SAFETENSORS) {
        const char *metadata = from->metadata ? from->metadata : "null";
        fprintf(out, ",\n  \"metadata\": ");
        print_strict_json(out, metadata);
    }
    fprintf(out, "\n}\n");
}

/* All or nothing, so that a failure leaves no half of an object. */
static void print_whole_json(const request *asked, const source *from, const object *shared)
{
    text_stream json;
    print_json(begin_text(&json), asked, from, shared);
    char *text = end_text(&json);
    fputs(text, stdout);
    free(text);
}

/* A pool has workers, where all else has keys. */
static void list_workers(const request *asked, const object_list *found)
{
    if (asked->key_count || asked->has_rows || asked->batch_dims >= 0 || asked->checksum)
        quit(failure_status, "%s is a pool, which has no keys or rows", asked->paths[0]);
    if (asked->json) {
        print_json_heading(stdout, asked->paths[0], "pool", found->objects);
        puts("\n}");
    } else {
        print_heading(asked->paths[0], "pool", found->objects);
        print_table_of(stdout, found, WORKER, false, INT_MAX);
    }
}

int list_entries(const request *asked)
{
    const char *path = asked->paths[0];
    object_list found = segment_in(path) ? object_at(path) : (object_list){0};
    if (found.count && found.objects->kind == POOL) {
        list_workers(asked, &found);
    } else {
        source from;
        if (!open_source(asked, path, asked->checksum ? 0 : TDICT_STRUCTURE_ONLY, true, &from))
            quit(failure_status, "%s", tdict_last_error());
        if (from.is_buffer && !found.count)
            found = object_at(path);
        (asked->json ? print_whole_json : print_tree)(asked, &from, found.objects);
        close_source(&from);
    }
    free_objects(&found);
    return EXIT_SUCCESS;
}
