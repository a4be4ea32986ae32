/* safetensors: the length of a JSON header, that header, and the tensors end to end. */
#include "base/utf8.h"
#include "io/formats.h"
#include "io/manifest.h"
#include "io/stored.h"
#include "storage/directory.h"

#include <inttypes.h>
#include <tdict/non_tensor.h>

#define METADATA "__metadata__"

/* Where in the metadata a manifest is: tensordict reads only the first. */
static const char *const manifest_keys[] = {"tensordict", "tdict"};

enum { LENGTH_BYTES = sizeof(uint64_t) };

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
};

static bool is_manifest_key(tdi_name key)
{
    return tdi_name_is(key, manifest_keys[0]) || tdi_name_is(key, manifest_keys[1]);
}

/* Append `"key":"value",` to a buffer. */
static tdict_status print_metadatum(void *out, tdi_name key, tdi_json *value)
{
    if (!tdi_json_word(value))
        return tdi_damaged("the metadata %s is not a string", TDI_QUOTE(key.text, key.length));
    if (is_manifest_key(key))
        return TDICT_OK;
    tdi_json_print_string(key, out);
    tdi_buffer_printf(out, ":");
    tdi_json_print(value, out);
    tdi_buffer_printf(out, ",");
    return tdi_buffer_status(out);
}

/* Reading */

typedef struct span {
    int64_t begin, end;
} span;

typedef struct loading {
    tdi_reader *reader;
    tdi_storage *file;
    int64_t data_offset;
    tdict *td;
    tdi_buffer *spans;
} loading;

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

static tdict_status read_tensor(const loading *self, tdi_name key, const tdi_json *entry)
{
    tdict_dtype dtype;
    tdi_dims shape;
    TDI_TRY(read_dtype(tdi_json_word(tdi_json_get(entry, "dtype")), &dtype));
    TDI_TRY(tdi_read_shape(tdi_json_get(entry, "shape"), "shape", &shape));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(dtype)));
    const tdi_json *given = tdi_json_get(entry, "data_offsets");
    span at;
    if (tdi_json_length(given) != 2 || !tdi_json_integer(tdi_json_at(given, 0), &at.begin) ||
        !tdi_json_integer(tdi_json_at(given, 1), &at.end) || at.begin < 0 || at.end < at.begin)
        return tdi_damaged("\"data_offsets\" is not a beginning and an end");
    if (at.end > self->file->size - self->data_offset)
        return tdi_damaged("its data runs past the end of the file; was that cut short?");
    tdi_buffer_append(self->spans, &at, sizeof at);
    tdi_leaf leaf;
    tdi_leaf_row_major(NULL, dtype, tdi_dims_shape(&shape), &leaf);
    tdi_stored stored =
        tdi_plainly_stored(self->file, self->data_offset + at.begin, at.end - at.begin);
    return tdi_add_stored(self->reader, self->td, key, &stored, &leaf);
}

static tdict_status read_entry(void *context, tdi_name key, tdi_json *entry)
{
    return tdi_name_is(key, METADATA) ? TDICT_OK
                                      : tdi_in_name(read_tensor(context, key, entry), key);
}

static int by_place(const void *left, const void *right)
{
    const span *a = left, *b = right;
    return a->begin != b->begin ? TDI_ORDER(a->begin, b->begin) : TDI_ORDER(a->end, b->end);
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

static tdict_status read_metadata(tdi_reader *reader, const tdi_json *metadata,
                                  tdi_buffer *manifest)
{
    if (!metadata)
        return TDICT_OK;
    if (!tdi_json_is_object(metadata))
        return tdi_damaged("\"" METADATA "\" is not an object");
    TDI_BUFFER(members);
    TDI_TRY(tdi_json_each_member(metadata, print_metadatum, &members));
    if (members.size && !reader->metadata.size)
        tdi_buffer_printf(&reader->metadata, "{%.*s}", (int)members.size - 1, members.data);
    for (size_t i = 0; manifest && !manifest->size && i < TDI_COUNT(manifest_keys); i++)
        if (tdi_json_has(metadata, manifest_keys[i]))
            tdi_json_append_string(tdi_json_get(metadata, manifest_keys[i]), manifest);
    return tdi_buffer_status(&reader->metadata);
}

/* Add the file's tensors to `td`. `manifest` may be NULL. */
static tdict_status read_file(tdi_reader *reader, tdi_storage *file, tdict *td,
                              tdi_buffer *manifest)
{
    if (!tdi_is_safetensors((tdi_name){file->base, (size_t)file->size}))
        return tdi_damaged("not a safetensors file");
    int64_t length, budget = reader->budget;
    memcpy(&length, file->base, sizeof length);
    if (length > file->size - LENGTH_BYTES)
        return tdi_damaged("its header of %" PRId64 " bytes runs past the end of the file", length);
    TDI_AUTO_JSON tdi_json *header = NULL;
    TDI_BUFFER(spans);
    TDI_TRY(tdi_json_parse_within(file->base + LENGTH_BYTES, (size_t)length, &budget, &header));
    if (!tdi_json_is_object(header))
        return tdi_damaged("its header is not a JSON object");
    loading self = {reader, file, LENGTH_BYTES + length, td, &spans};
    TDI_TRY(tdi_json_each_member(header, read_entry, &self));
    TDI_TRY(check_spans(&spans, file->size - self.data_offset));
    return read_metadata(reader, tdi_json_get(header, METADATA), manifest);
}

tdict_status tdi_safetensors_read(tdi_reader *reader, tdict **out)
{
    TDI_BUFFER(manifest);
    TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
    TDI_TRY(read_file(reader, reader->file, *out, &manifest));
    TDI_TRY(tdi_buffer_status(&manifest));
    return manifest.size ? tdi_manifest_apply(reader, (tdi_name){manifest.data, manifest.size}, out)
                         : TDICT_OK;
}

typedef struct gathering {
    tdi_reader *reader;
    int directory;
    tdict *td;
    tdict *shards_read; /* as keys */
} gathering;

static tdict_status read_shard(const gathering *self, const char *name)
{
    TDI_AUTO_STORAGE tdi_storage *file = NULL;
    TDI_TRY(tdi_reader_map(self->reader, self->directory, name, &file));
    TDI_TRY(read_file(self->reader, file, self->td, NULL));
    return tdict_set_json(self->shards_read, TDICT_KEY(name), "null");
}

/* Every shard is read, so that a key which two of them hold is an error. */
static tdict_status find_in_shard(void *context, tdi_name key, tdi_json *shard)
{
    const gathering *self = context;
    const char *name = tdi_json_word(shard);
    if (!name || strchr(name, '/') || !tdi_utf8_valid(name, strlen(name)))
        return tdi_in_name(tdi_damaged("its shard is not the name of a file beside the index"),
                           key);
    if (!tdi_table_find(self->shards_read->table, tdi_name_of(name)))
        TDI_TRY(tdi_in_file(read_shard(self, name), TDI_QUOTE(name, strlen(name))));
    if (!tdi_table_find(self->td->table, key))
        return tdi_in_name(tdi_damaged("%s lacks it", TDI_QUOTE(name, strlen(name))), key);
    return TDICT_OK;
}

/* The shards are beside the path as it was given, even if that is a link into a cache. */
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
    TDI_AUTO_CLOSE int directory = -1;
    TDI_TRY(tdi_open_parent(reader->path, &directory));
    TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
    TDI_AUTO_DICT tdict *shards_read = NULL;
    TDI_TRY(tdict_new(TDICT_NO_DIMS, &shards_read));
    return tdi_json_each_member(shards, find_in_shard,
                                &(gathering){reader, directory, *out, shards_read});
}

/* Writing */

static bool is_usable(tdi_name name)
{
    return !tdi_name_is(name, METADATA);
}

static tdict_status print_given_metadatum(void *out, tdi_name key, tdi_json *value)
{
    if (is_manifest_key(key))
        return tdi_fail(TDICT_E_ARG, "the metadata key '%s' is for the dict's structure", key.text);
    return print_metadatum(out, key, value);
}

static tdict_status print_given_metadata(const char *given, tdi_buffer *out)
{
    TDI_AUTO_JSON tdi_json *metadata = NULL;
    TDI_TRY(tdi_json_parse(given, strlen(given), &metadata));
    if (!tdi_json_is_object(metadata))
        return tdi_fail(TDICT_E_ARG, "the metadata is not a JSON object");
    return tdi_json_each_member(metadata, print_given_metadatum, out);
}

static tdict_status print_metadata(const char *given, const tdi_manifest *manifest, tdi_buffer *out)
{
    TDI_BUFFER(members);
    tdict_status status = given ? print_given_metadata(given, &members) : TDICT_OK;
    TDI_TRY(status == TDICT_E_FORMAT ? TDICT_E_ARG : status);
    if (manifest->json.size) {
        tdi_buffer_printf(&members, "\"%s\":", manifest_keys[manifest->extended]);
        tdi_json_print_string((tdi_name){manifest->json.data, manifest->json.size}, &members);
        tdi_buffer_printf(&members, ",");
    }
    if (members.size)
        tdi_buffer_printf(out, "\"" METADATA "\":{%.*s}", (int)members.size - 1, members.data);
    return tdi_buffer_status(&members);
}

/* The format allows no padding, so the widest elements go first, and then all are aligned. */
static int size_class(const tdi_item *leaf)
{
    return __builtin_ctzll((uint64_t)tdi_item_size(tdi_item_dtype(leaf)));
}

enum { SIZE_CLASSES = 4 };

static tdict_status print_header(const tdi_inventory *all, const char *metadata, tdi_buffer *out)
{
    TDI_MANIFEST(manifest);
    TDI_TRY(tdi_manifest_make(all, is_usable, NULL, NULL, &manifest));
    int64_t next[SIZE_CLASSES] = {0};
    TDI_EACH_LEAF(leaf, all)
    {
        if (!dtype_names[tdi_item_dtype(leaf)])
            return tdi_cannot_hold(leaf, "%s", tdict_dtype_name(tdi_item_dtype(leaf)));
        for (int narrower = 0; narrower < size_class(leaf); narrower++)
            next[narrower] += leaf->bytes;
    }
    tdi_buffer_printf(out, "{");
    TDI_TRY(print_metadata(metadata, &manifest, out));
    TDI_EACH_LEAF(leaf, all)
    {
        int64_t begin = next[size_class(leaf)], end = next[size_class(leaf)] += leaf->bytes;
        tdi_buffer_append(out, ",", out->size > 1);
        tdi_json_print_string(tdi_manifest_name(&manifest, leaf), out);
        tdi_buffer_printf(
            out, ":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRId64 ",%" PRId64 "]}",
            dtype_names[tdi_item_dtype(leaf)], tdi_item_shape_text(leaf).text, begin, end);
    }
    tdi_buffer_printf(out, "}");
    tdi_buffer_printf(out, "%*s", (int)(-(LENGTH_BYTES + out->size) % TDI_ALIGNMENT), "");
    return tdi_json_check_readable(out);
}

tdict_status tdi_safetensors_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    TDI_BUFFER(header);
    TDI_TRY(print_header(all, file->outlet.meter->opts->metadata, &header));
    int64_t length = (int64_t)header.size;
    TDI_TRY(tdi_file_outlet_reserve(file, LENGTH_BYTES + length + all->bytes));
    TDI_TRY(tdi_put(&file->outlet, &length, sizeof length));
    TDI_TRY(tdi_put_buffer(&file->outlet, &header));
    for (int width = SIZE_CLASSES - 1; width >= 0; width--)
        TDI_EACH_LEAF(leaf, all)
    TDI_TRY(size_class(leaf) == width ? tdi_put_item(&file->outlet, leaf) : TDICT_OK);
    return TDICT_OK;
}
