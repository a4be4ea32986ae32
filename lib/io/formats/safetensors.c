/* safetensors: the length of a JSON header, that header, and the tensors end to end. */
#include "base/utf8.h"
#include "dict/core/attributes.h"
#include "io/formats/formats.h"
#include "io/formats/manifest.h"
#include "io/metadata.h"
#include "io/stored.h"
#include "storage/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <tdict/non_tensor.h>

#define METADATA "__metadata__"

enum { LENGTH_BYTES = sizeof(uint64_t), METADATUM_BYTES = 256 };

static const char *const dtype_names[TDI_DTYPE_END] = {
    [TDICT_BOOL] = "BOOL",
    [TDICT_UINT8] = "U8",
    [TDICT_UINT16] = "U16",
    [TDICT_UINT32] = "U32",
    [TDICT_UINT64] = "U64",
    [TDICT_INT8] = "I8",
    [TDICT_INT16] = "I16",
    [TDICT_INT32] = "I32",
    [TDICT_INT64] = "I64",
    [TDICT_FLOAT16] = "F16",
    [TDICT_BFLOAT16] = "BF16",
    [TDICT_FLOAT32] = "F32",
    [TDICT_FLOAT64] = "F64",
    [TDICT_COMPLEX64] = "C64",
    [TDICT_FLOAT8_E4M3FN] = "F8_E4M3",
    [TDICT_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [TDICT_FLOAT8_E5M2] = "F8_E5M2",
    [TDICT_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [TDICT_FLOAT8_E8M0FNU] = "F8_E8M0",
    [TDICT_FLOAT4_E2M1FN_X2] = "F4",
};

/* Reading */

typedef struct span {
    int64_t begin, end;
} span;

/* What one file, or all the shards of a set, add up to. */
typedef struct file_set {
    tdi_reader *reader;
    tdict *td, *wanted;
    int directory;      /* of a set's index */
    tdict *shards_read; /* as keys */
    tdict *metadata_by_key;
    tdi_buffer metadata; /* an object that is still open */
    tdi_buffer manifest;
    int same_manifests; /* how many files have it; -1 once one has not */
} file_set;

typedef struct one_file {
    file_set *all;
    tdi_storage *file;
    const char *name; /* of a shard */
    int64_t data_offset;
    tdi_buffer *spans;
} one_file;

bool tdi_is_safetensors(tdi_name bytes)
{
    uint64_t length;
    if (bytes.length <= LENGTH_BYTES)
        return false;
    memcpy(&length, bytes.text, sizeof length);
    return length <= UINT32_MAX && tdi_json_may_be_object((tdi_name){bytes.text + LENGTH_BYTES,
                                                                     bytes.length - LENGTH_BYTES});
}

static tdict_status read_dtype(const char *name, tdict_dtype *out)
{
    if (!name)
        return tdi_damaged("\"dtype\" is missing or is not a string");
    for (*out = TDICT_BOOL; *out < (tdict_dtype)TDI_DTYPE_END; ++*out)
        if (dtype_names[*out] && strcmp(name, dtype_names[*out]) == 0)
            return TDICT_OK;
    return tdi_fail(TDICT_E_UNSUPPORTED, "the dtype %s is not supported",
                    TDI_QUOTE(name, strlen(name)));
}

static tdict_status read_span(const one_file *self, const tdi_json *given, span *at)
{
    if (tdi_json_length(given) != 2 || !tdi_json_integer(tdi_json_at(given, 0), &at->begin) ||
        !tdi_json_integer(tdi_json_at(given, 1), &at->end) || at->begin < 0 || at->end < at->begin)
        return tdi_damaged("\"data_offsets\" is not a beginning and an end");
    if (at->end > self->file->size - self->data_offset)
        return tdi_damaged("its data runs past the end of the file; was that cut short?");
    tdi_buffer_append(self->spans, at, sizeof *at);
    return TDICT_OK;
}

/* For float4 the header counts values, which are two to a byte. */
static tdict_status count_pairs(tdi_dims *shape)
{
    if (!shape->rank || shape->size[shape->rank - 1] % 2)
        return tdi_fail(TDICT_E_UNSUPPORTED, "the last dim of F4 %s is not whole bytes",
                        TDI_SHOW(tdi_dims_shape(shape)));
    shape->size[shape->rank - 1] /= 2;
    return TDICT_OK;
}

static tdict_status read_tensor(const one_file *self, tdi_name key, const tdi_json *entry)
{
    tdict_dtype dtype;
    tdi_dims shape;
    span at;
    tdict_status status = read_dtype(tdi_json_word(tdi_json_get(entry, "dtype")), &dtype);
    if (!status)
        status = tdi_read_shape(tdi_json_get(entry, "shape"), "shape", &shape);
    if (!status && dtype == TDICT_FLOAT4_E2M1FN_X2)
        status = count_pairs(&shape);
    /* If a manifest gives it a key that is wanted after all, that finds it missing. */
    if ((status == TDICT_E_UNSUPPORTED || status == TDICT_E_LIMIT) &&
        !tdi_is_wanted(self->all->wanted, key, NULL))
        return read_span(self, tdi_json_get(entry, "data_offsets"), &at);
    TDI_TRY(status);
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(dtype)));
    TDI_TRY(read_span(self, tdi_json_get(entry, "data_offsets"), &at));
    tdi_leaf leaf;
    tdi_leaf_row_major(NULL, dtype, tdi_dims_shape(&shape), &leaf);
    tdi_stored stored =
        tdi_plainly_stored(self->file, self->data_offset + at.begin, at.end - at.begin);
    return tdi_add_stored(self->all->reader, self->all->td, key, &stored, &leaf);
}

static tdict_status read_entry(void *context, tdi_name key, tdi_json *entry)
{
    return tdi_name_is(key, METADATA) ? TDICT_OK
                                      : tdi_in_name(read_tensor(context, key, entry), key);
}

static int by_place(const void *left, const void *right)
{
    const span *a = left, *b = right;
    return a->begin != b->begin ? TDI_COMPARE(a->begin, b->begin) : TDI_COMPARE(a->end, b->end);
}

static tdict_status check_spans(tdi_buffer *list, int64_t data_bytes)
{
    tdi_buffer_append(list, &(span){data_bytes, data_bytes}, sizeof(span));
    TDI_TRY(tdi_buffer_status(list));
    span *spans = (span *)list->data;
    qsort(spans, TDI_ITEMS(list, span), sizeof *spans, by_place);
    for (int64_t i = 0, end = 0; i < (int64_t)TDI_ITEMS(list, span); end = spans[i++].end)
        if (spans[i].begin != end)
            return tdi_damaged("the tensors %s at byte %" PRId64 " of the data",
                               spans[i].begin < end ? "overlap" : "leave a gap", end);
    return TDICT_OK;
}

static void append_metadatum(tdi_buffer *out, tdi_name key, const char *json)
{
    tdi_buffer_append(out, out->size ? "," : "{", 1);
    tdi_json_print_string(key, out);
    tdi_buffer_printf(out, ":%s", json);
}

/* Where an earlier shard has another value, this one goes under "SHARD:KEY". */
static tdict_status merge_metadatum(const one_file *self, tdi_name key, const char *json)
{
    tdict *seen = self->all->metadata_by_key;
    if (!tdi_table_find(seen->table, key)) {
        append_metadatum(&self->all->metadata, key, json);
        return tdict_set_json(seen, tdi_key_of(&key), json);
    }
    TDI_AUTO_FREE char *earlier = NULL;
    TDI_TRY(tdict_get_json(seen, tdi_key_of(&key), &earlier));
    if (strcmp(earlier, json) == 0)
        return TDICT_OK;
    TDI_BUFFER(longer);
    tdi_buffer_printf(&longer, "%s:", self->name);
    tdi_buffer_append(&longer, key.text, key.length);
    TDI_TRY(tdi_buffer_status(&longer));
    return merge_metadatum(self, (tdi_name){longer.data, longer.size}, json);
}

static tdict_status read_metadatum(void *context, tdi_name key, tdi_json *value)
{
    const one_file *self = context;
    bool is_own;
    TDI_TRY(tdi_metadatum_check(key, value, &is_own));
    if (!is_own)
        return TDICT_OK;
    TDI_BUFFER(json);
    tdi_json_print(value, &json);
    TDI_TRY(tdi_buffer_status(&json));
    if (!self->name)
        return append_metadatum(&self->all->metadata, key, json.data), TDICT_OK;
    TDI_TRY(tdi_reader_charge(self->all->reader, 2,
                              METADATUM_BYTES + (int64_t)(key.length + json.size)));
    return merge_metadatum(self, key, json.data);
}

static tdict_status read_metadata(one_file *self, const tdi_json *metadata)
{
    file_set *all = self->all;
    if (metadata && !tdi_json_is_object(metadata))
        return tdi_damaged("\"" METADATA "\" is not an object");
    TDI_TRY(metadata ? tdi_json_each_member(metadata, read_metadatum, self) : TDICT_OK);
    TDI_BUFFER(manifest);
    for (size_t i = 0; !manifest.size && i < TDI_COUNT(tdi_manifest_keys); i++)
        if (tdi_json_has(metadata, tdi_manifest_keys[i]))
            tdi_json_append_string(tdi_json_get(metadata, tdi_manifest_keys[i]), &manifest);
    TDI_TRY(tdi_buffer_status(&manifest));
    if (!all->same_manifests)
        tdi_buffer_append(&all->manifest, manifest.data, manifest.size);
    bool is_same = manifest.size && manifest.size == all->manifest.size &&
                   memcmp(manifest.data, all->manifest.data, manifest.size) == 0;
    all->same_manifests = is_same && all->same_manifests >= 0 ? all->same_manifests + 1 : -1;
    return tdi_buffer_status(&all->manifest);
}

static tdict_status read_file(file_set *all, tdi_storage *file, const char *name)
{
    if (!tdi_is_safetensors((tdi_name){file->base, (size_t)file->size}))
        return tdi_damaged("not a safetensors file");
    int64_t length, budget = all->reader->budget;
    memcpy(&length, file->base, sizeof length);
    if (length > file->size - LENGTH_BYTES)
        return tdi_damaged("its header of %" PRId64 " bytes runs past the end of the file", length);
    TDI_AUTO_JSON tdi_json *header = NULL;
    TDI_BUFFER(spans);
    TDI_TRY(tdi_json_parse_within(file->base + LENGTH_BYTES, (size_t)length, &budget, &header));
    if (!tdi_json_is_object(header))
        return tdi_damaged("its header is not a JSON object");
    one_file self = {all, file, name, LENGTH_BYTES + length, &spans};
    TDI_TRY(tdi_json_each_member(header, read_entry, &self));
    TDI_TRY(check_spans(&spans, file->size - self.data_offset));
    return read_metadata(&self, tdi_json_get(header, METADATA));
}

static void free_file_set(file_set *self)
{
    tdict_release(self->td);
    tdict_release(self->wanted);
    tdi_close_at(&self->directory);
    tdict_release(self->shards_read);
    tdict_release(self->metadata_by_key);
    tdi_buffer_free(&self->metadata);
    tdi_buffer_free(&self->manifest);
}

#define FILE_SET(name, owner)                                                                      \
    TDI_CLEANUP(free_file_set) file_set name = {.reader = (owner), .directory = -1}

static tdict_status begin(file_set *self)
{
    TDI_TRY(tdi_wanted_keys(self->reader, &self->wanted));
    return tdict_new(TDICT_NO_DIMS, &self->td);
}

static tdict_status finish(file_set *self, bool has_manifest, tdict **out)
{
    *out = TDI_TAKE(self->td);
    if (has_manifest)
        TDI_TRY(tdi_manifest_apply(self->reader,
                                   (tdi_name){self->manifest.data, self->manifest.size}, out));
    tdi_buffer_append(&self->metadata, "}", self->metadata.size > 0);
    TDI_TRY(tdi_buffer_status(&self->metadata));
    return tdi_attach_metadata(*out, (tdi_name){self->metadata.data, self->metadata.size});
}

tdict_status tdi_safetensors_read(tdi_reader *reader, tdict **out)
{
    FILE_SET(all, reader);
    TDI_TRY(begin(&all));
    TDI_TRY(read_file(&all, reader->file, NULL));
    return finish(&all, all.same_manifests > 0, out);
}

#define outside_the_folder()                                                                       \
    tdi_damaged("its shard is not a file beside the index, or in a folder under it")

/* As in a saved dict, links to files are followed and links to directories are not. */
static tdict_status map_shard(const file_set *self, const char *name, tdi_storage **out)
{
    TDI_AUTO_CLOSE int folder = -1;
    int at = self->directory;
    for (const char *slash; (slash = strchr(name, '/')); name = slash + 1, at = folder) {
        TDI_AUTO_FREE char *part = strndup(name, (size_t)(slash - name));
        if (!part)
            return tdi_no_memory();
        if (!*part || strcmp(part, "..") == 0)
            return outside_the_folder();
        int inner = openat(at, part, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        if (inner < 0)
            return errno == ENOTDIR || errno == ELOOP ? outside_the_folder()
                                                      : tdi_fail_os(errno, "cannot open");
        tdi_close_at(&folder);
        folder = inner;
    }
    return tdi_reader_map(self->reader, at, name, out);
}

static tdict_status read_shard(file_set *self, const char *name)
{
    TDI_AUTO_STORAGE tdi_storage *file = NULL;
    TDI_TRY(map_shard(self, name, &file));
    TDI_TRY(read_file(self, file, name));
    return tdict_set_json(self->shards_read, TDICT_KEY(name), "null");
}

/* Every shard is read, so that a key which two of them hold is an error. */
static tdict_status find_in_shard(void *context, tdi_name key, tdi_json *shard)
{
    file_set *self = context;
    const char *name = tdi_json_word(shard);
    if (!name || !tdi_utf8_valid(name, strlen(name)))
        return tdi_in_name(outside_the_folder(), key);
    if (!tdi_table_find(self->shards_read->table, tdi_name_of(name)))
        TDI_TRY(tdi_in_file(read_shard(self, name), TDI_QUOTE(name, strlen(name))));
    if (!tdi_table_find(self->td->table, key) && tdi_is_wanted(self->wanted, key, NULL))
        return tdi_in_name(tdi_damaged("%s lacks it", TDI_QUOTE(name, strlen(name))), key);
    return TDICT_OK;
}

/* An index also has numbers, such as "total_size", which say nothing that the shards do not. */
static tdict_status read_if_string(void *context, tdi_name key, tdi_json *value)
{
    return tdi_json_word(value) ? read_metadatum(context, key, value) : TDICT_OK;
}

/* The shards are beside the path as it was given, even if that is a link into a cache. A manifest
 * that several have in common came from the file that they were cut from. */
tdict_status tdi_shards_read(tdi_reader *reader, tdict **out)
{
    TDI_AUTO_JSON tdi_json *index = NULL;
    TDI_TRY(tdi_json_parse_within(reader->file->base, (size_t)reader->file->size, &reader->budget,
                                  &index));
    const tdi_json *shards = tdi_json_get(index, "weight_map");
    if (!tdi_json_is_object(shards))
        return tdi_damaged("%s", tdi_json_has(index, "_type")
                                     ? "it describes a memmap directory; open the directory"
                                     : "JSON, but not the index of a sharded safetensors set");
    FILE_SET(all, reader);
    TDI_TRY(begin(&all));
    TDI_TRY(tdi_open_parent(reader->path, &all.directory));
    TDI_TRY(tdict_new(TDICT_NO_DIMS, &all.shards_read));
    TDI_TRY(tdict_new(TDICT_NO_DIMS, &all.metadata_by_key));
    TDI_TRY(tdi_json_each_member(shards, find_in_shard, &all));
    const tdi_json *own = tdi_json_get(index, "metadata");
    if (tdi_json_is_object(own))
        TDI_TRY(
            tdi_json_each_member(own, read_if_string, &(one_file){.all = &all, .name = "index"}));
    return finish(&all, all.same_manifests > 1, out);
}

/* Writing */

static bool is_usable(tdi_name name)
{
    return !tdi_name_is(name, METADATA);
}

static void print_metadata(const tdi_buffer *own, const tdi_manifest *manifest, tdi_buffer *out)
{
    if (!own->size && !manifest->json.size)
        return;
    tdi_buffer_printf(out, "\"" METADATA "\":");
    tdi_buffer_append(out, own->size ? own->data : "{", own->size ? own->size - 1 : 1);
    if (manifest->json.size) {
        tdi_buffer_printf(out, "%s\"%s\":", own->size ? "," : "",
                          tdi_manifest_keys[manifest->extended]);
        tdi_json_print_string((tdi_name){manifest->json.data, manifest->json.size}, out);
    }
    tdi_buffer_printf(out, "}");
}

/* The format allows no padding, so the widest elements go first, and then all are aligned. */
static int size_class(const tdi_item *leaf)
{
    return __builtin_ctzll((uint64_t)tdi_item_size(tdi_item_dtype(leaf)));
}

enum { SIZE_CLASSES = 4 };

static tdict_status print_header(const tdi_entry_list *all, tdi_buffer *out)
{
    TDI_MANIFEST(manifest);
    tdi_entry_list structure = *all;
    structure.metadata.size = 0; /* which has a place of its own here */
    TDI_TRY(tdi_manifest_make(&structure, is_usable, NULL, NULL, &manifest));
    int64_t next[SIZE_CLASSES] = {0};
    TDI_EACH_LEAF(leaf, all)
    {
        if (!dtype_names[tdi_item_dtype(leaf)])
            return tdi_cannot_hold(leaf, "%s", tdict_dtype_name(tdi_item_dtype(leaf)));
        for (int narrower = 0; narrower < size_class(leaf); narrower++)
            next[narrower] += leaf->bytes;
    }
    tdi_buffer_printf(out, "{");
    print_metadata(&all->metadata, &manifest, out);
    TDI_EACH_LEAF(leaf, all)
    {
        int64_t begin = next[size_class(leaf)], end = next[size_class(leaf)] += leaf->bytes;
        tdi_dims shape = tdi_item_shape(leaf);
        if (tdi_item_dtype(leaf) == TDICT_FLOAT4_E2M1FN_X2) {
            if (!shape.rank)
                return tdi_cannot_hold(leaf, "float4_e2m1fn_x2 with no dims");
            shape.size[shape.rank - 1] *= 2;
        }
        tdi_buffer_append(out, ",", out->size > 1);
        tdi_json_print_string(tdi_manifest_name(&manifest, leaf), out);
        tdi_buffer_printf(
            out, ":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRId64 ",%" PRId64 "]}",
            dtype_names[tdi_item_dtype(leaf)], TDI_SHOW(tdi_dims_shape(&shape)), begin, end);
    }
    tdi_buffer_printf(out, "}");
    tdi_buffer_printf(out, "%*s", (int)(-(LENGTH_BYTES + out->size) % TDI_ALIGNMENT), "");
    return tdi_json_check_readable(out);
}

tdict_status tdi_safetensors_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    TDI_BUFFER(header);
    TDI_TRY(print_header(all, &header));
    int64_t length = (int64_t)header.size;
    TDI_TRY(tdi_file_sink_reserve(file, LENGTH_BYTES + length + all->bytes));
    TDI_TRY(tdi_put(&file->sink, &length, sizeof length));
    TDI_TRY(tdi_put_buffer(&file->sink, &header));
    for (int width = SIZE_CLASSES - 1; width >= 0; width--)
        TDI_EACH_LEAF(leaf, all)
    TDI_TRY(size_class(leaf) == width ? tdi_put_item(&file->sink, leaf) : TDICT_OK);
    return TDICT_OK;
}
