/* Files from others: damaged and hostile ones are refused by name, and ordinary variations open. */
#include "base/crc32.h"
#include "io/codec/zip.h"
#include "support/files.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZED
#endif
#endif

enum { MIB = 1 << 20 };

#define FORMAT TDICT_E_FORMAT
#define UNSUPPORTED TDICT_E_UNSUPPORTED
#define LIMIT TDICT_E_LIMIT

static char path[PATH_MAX];
static const encoding *way;

/* The sanitizers reserve terabytes of addresses. */
static void limit_memory(void)
{
#ifndef SANITIZED
    set_soft_limit(RLIMIT_AS, 1 << 30);
#endif
    snprintf(path, sizeof path, "%s", scratch_path("file"));
}

static void assert_cannot_open(tdict_status status, const char *words)
{
    AUTO tdict *td = NULL;
    tdict_status got = tdict_open(path, TDICT_OPTS(tdict_open_opts, .flags = TDICT_VERIFY), &td);
    const char *message = td ? "it opens" : tdict_last_error();
    REQUIRE(got == status && strstr(message, path) && strstr(message, words),
            "expected %s and \"%s\", got %s: %s", tdict_status_name(status), words,
            tdict_status_name(got), message);
}

/* Each of these wraps some text in a format, with the bytes 1 to 8 for data. */
typedef void writer(const char *to, const char *text);
#define DATA "\1\2\3\4\5\6\7\10"

static void put_parts(const char *to, tdi_name first, tdi_name second, tdi_name third)
{
    FILE *file = fopen(to, "w");
    ck_assert_ptr_nonnull(file);
    fwrite(first.text, 1, first.length, file);
    fwrite(second.text, 1, second.length, file);
    fwrite(third.text, 1, third.length, file);
    ck_assert_int_eq(fclose(file), 0);
}

static void safetensors(const char *to, const char *text)
{
    uint64_t length = strlen(text);
    put_parts(to, (tdi_name){(char *)&length, 8}, tdi_name_of(text), tdi_name_of(DATA));
}

static void consolidated(const char *to, const char *text)
{
    uint64_t length = strlen(text);
    put_parts(to, tdi_name_of(DATA), tdi_name_of(text), (tdi_name){(char *)&length, 8});
}

static void npy(const char *to, const char *text)
{
    char start[12] = "\x93NUMPY\2";
    memcpy(start + 8, &(uint32_t){(uint32_t)strlen(text)}, 4);
    put_parts(to, (tdi_name){start, sizeof start}, tdi_name_of(text), tdi_name_of(DATA));
}

/* Beside it are files that a key must not reach. */
static void folder(const char *to, const char *text)
{
    ck_assert_int_eq(mkdir(to, 0777), 0);
    write_text(scratch_path("file/meta.json"), text);
    write_text(scratch_path("file/x.memmap"), DATA);
    write_text(scratch_path("x.memmap"), DATA);
    write_text(scratch_path("meta.json"), text);
}

/* An archive of stored members, given as pairs of name and contents. */
static void write_zip(const char *to, const char *const (*members)[2], uint16_t count)
{
    AUTO_FREE char *listing = NULL;
    size_t listing_bytes;
    FILE *file = fopen(to, "w"), *directory = open_memstream(&listing, &listing_bytes);
    for (int i = 0; i < count; i++) {
        uint32_t size = (uint32_t)strlen(members[i][1]);
        tdi_zip_common common = {.crc = tdi_crc32(0, members[i][1], size),
                                 .size = size,
                                 .full_size = size,
                                 .name_bytes = (uint16_t)strlen(members[i][0])};
        tdi_zip_central central = {TDI_ZIP_CENTRAL, .common = common,
                                   .offset = (uint32_t)ftell(file)};
        fwrite(&central, sizeof central, 1, directory);
        fputs(members[i][0], directory);
        fwrite(&(tdi_zip_local){TDI_ZIP_LOCAL, common}, sizeof(tdi_zip_local), 1, file);
        fprintf(file, "%s%s", members[i][0], members[i][1]);
    }
    fclose(directory);
    tdi_zip_end end = {TDI_ZIP_END,           0, 0, count, count, (uint32_t)listing_bytes,
                       (uint32_t)ftell(file), 0};
    fwrite(listing, 1, listing_bytes, file);
    fwrite(&end, sizeof end, 1, file);
    ck_assert_int_eq(fclose(file), 0);
}

static void tdz(const char *to, const char *text)
{
    write_zip(
        to,
        (const char *const[][2]){{"meta.json", text}, {"x.memmap", DATA}, {"../x.memmap", DATA}},
        3);
}

static void zip_of(const char *to, const char *name)
{
    write_zip(to, (const char *const[][2]){{name, DATA}, {"twin", DATA}}, 2);
}

#define TENSOR(key, dtype, shape, offsets)                                                         \
    "\"" key "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"
#define TENSOR_X TENSOR("x", "U8", "[8]", "[0,8]")

static void shards(const char *to, const char *text)
{
    safetensors(scratch_path("one"), "{" TENSOR_X "}");
    safetensors(scratch_path("two"), "{" TENSOR("y", "I8", "[8]", "[0,8]") "}");
    safetensors(scratch_path("clash"), "{" TENSOR_X "," TENSOR("z", "U8", "[0]", "[8,8]") "}");
    write_text(to, text);
}

#define ONE(dtype, shape, offsets) "{" TENSOR("x", dtype, shape, offsets) "}"
#define MANIFEST(keys)                                                                             \
    "{" TENSOR_X ",\"__metadata__\":{\"tensordict\":\"{\\\"version\\\":1,\\\"root\\\":" keys "}\"" \
    "}}"
#define LEVEL(batch, keys) "{\\\"batch_size\\\":" batch ",\\\"keys\\\":{" keys "}}"
#define PLACED(key, name) "\\\"" key "\\\":{\\\"tensor\\\":\\\"" name "\\\"}"
#define NODE(batch, leaves, rest)                                                                  \
    "{\"cls\":\"TensorDict\",\"cls_metadata\":{\"batch_size\":" batch "},\"non_tensors\":{},"      \
    "\"leaves\":{" leaves "}" rest "}"
#define SPAN(shape, span) "\"x\":[\"torch.uint8\"," shape "," span "]"
#define HEADER(descr, shape) "{'descr': " descr ", 'fortran_order': False, 'shape': " shape "}"
#define DENSE_TYPE "\"_type\":\"<class 'tensordict._td.TensorDict'>\""
#define META(entries) "{" entries ",\"shape\":[]," DENSE_TYPE "}"
#define LEAF(key, shape) "\"" key "\":{\"dtype\":\"torch.uint8\",\"shape\":" shape "}"
#define INDEX(entries) "{\"weight_map\":{" entries "}}"
#define VAST "4611686018427387904"

static const struct {
    writer *write;
    const char *text;
    tdict_status status;
    const char *words;
} hostile[] = {
    {write_text, "", FORMAT, "empty"},
    {write_text, "just some text", FORMAT, "not a tdict file"},
    {write_text, "\x80\4\x95 anything.", UNSUPPORTED, "pickle"},
    {write_text, "version https://git-lfs.github.com/spec/v1\n", FORMAT, "git lfs pull"},
    {safetensors, "{\"x\":", FORMAT, "bad JSON"},
    {safetensors, "{\"\xFF\":1}", FORMAT, "UTF-8"},
    {safetensors, "{\"x\":7}", FORMAT, "\"dtype\""},
    {safetensors, ONE("F6_E2M3", "[8]", "[0,6]"), UNSUPPORTED, "F6_E2M3"},
    {safetensors, ONE("F4", "[16,1]", "[0,8]"), UNSUPPORTED, "not whole bytes"},
    {safetensors, ONE("F4", "[]", "[0,8]"), UNSUPPORTED, "not whole bytes"},
    {safetensors, ONE("F4", "[8]", "[0,8]"), FORMAT, "takes 4"},
    {safetensors, ONE("U8", "[9]", "[0,8]"), FORMAT, "takes 9"},
    {safetensors, ONE("U8", "[9]", "[0,9]"), FORMAT, "past the end"},
    {safetensors, ONE("U8", "[8]", "[-8,0]"), FORMAT, "data_offsets"},
    {safetensors, ONE("U8", "[8]", "[8,0]"), FORMAT, "data_offsets"},
    {safetensors, ONE("U8", "[-8]", "[0,8]"), FORMAT, "negative"},
    {safetensors, ONE("U8", "[8.5]", "[0,8]"), FORMAT, "not a length"},
    {safetensors, ONE("U8", "[" VAST ",4]", "[0,0]"), LIMIT, "too large"},
    {safetensors, ONE("U8", "[8]", "[0,18446744073709551624]"), FORMAT, "64 bits"},
    {safetensors, ONE("U8", "[4]", "[4,8]"), FORMAT, "leave a gap"},
    {safetensors, "{" TENSOR_X "," TENSOR("y", "U8", "[4]", "[4,8]") "}", FORMAT, "overlap"},
    {safetensors, "{" TENSOR_X ",\"__metadata__\":{\"a\":1}}", FORMAT, "not a string"},
    {safetensors, MANIFEST(LEVEL("[]", "")), FORMAT, "no key for"},
    {safetensors, MANIFEST(LEVEL("[]", PLACED("x", "y"))), FORMAT, "not in the file"},
    {safetensors, MANIFEST(LEVEL("[]", PLACED("x", "x") "," PLACED("y", "x"))), FORMAT, "two keys"},
    {safetensors, MANIFEST(LEVEL("[3]", PLACED("x", "x"))), FORMAT, "batch size"},
    {shards, "{\"a\":1}", FORMAT, "not the index"},
    {shards, INDEX("\"x\":\"../one\""), FORMAT, "beside the index"},
    {shards, INDEX("\"x\":\"/one\""), FORMAT, "beside the index"},
    {shards, INDEX("\"x\":\"..\""), FORMAT, "regular file"},
    {shards, INDEX("\"x\":\"file\""), FORMAT, "not a safetensors file"},
    {shards, INDEX("\"x\":\"three\""), TDICT_E_NOT_FOUND, "three"},
    {shards, INDEX("\"y\":\"one\""), FORMAT, "lacks it"},
    {shards, INDEX("\"x\":\"one\",\"z\":\"clash\""), FORMAT, "twice"},
    {consolidated, "{}", FORMAT, "\"leaves\""},
    {consolidated, NODE("[]", SPAN("[9]", "0,9,0"), ""), FORMAT, "not among the 8"},
    {consolidated, NODE("[]", SPAN("[8]", "-8,0,0"), ""), FORMAT, "not among the 8"},
    {consolidated, NODE("[]", SPAN("[16]", "0,8,-8"), ""), FORMAT, "not among the 8"},
    {consolidated, NODE("[]", SPAN("[9]", "0,8,0"), ""), FORMAT, "takes 9"},
    {consolidated, NODE("[3]", SPAN("[8]", "0,8,0"), ""), FORMAT, "batch size"},
    {consolidated, NODE("[]", SPAN("[8]", "0,8,0"), ",\"x\":" NODE("[]", "", "")), FORMAT, "twice"},
    {consolidated, NODE("[]", "\"<NJT_OFFSETS>x\":[]", ""), FORMAT, "not described"},
    {npy, "{'descr': '|u1'}", FORMAT, "makes no sense"},
    {npy, HEADER("__import__('os')", "(8,)"), FORMAT, "makes no sense"},
    {npy, HEADER("'|u1'", "(-8,)"), FORMAT, "makes no sense"},
    {npy, HEADER("'|u1'", "(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,8)"), FORMAT, "16 dims"},
    {npy, HEADER("'|u1'", "(9,)"), FORMAT, "takes 9"},
    {npy, HEADER("'<f8'", "(" VAST VAST ",)"), LIMIT, "too large"},
    {npy, HEADER("'|O'", "(1,)"), UNSUPPORTED, "pickle"},
    {npy, HEADER("[('a', '|O')]", "(1,)"), UNSUPPORTED, "pickle"},
    {npy, HEADER("[('a', '<f8')]", "(2,)"), FORMAT, "takes 16"},
    {npy, HEADER("[('a', '<f4'), ('a', '<f4')]", "(1,)"), FORMAT, "twice"},
    {npy, HEADER("[('a', 'float32'), ('b', '<f4')]", "(1,)"), FORMAT, "no known size"},
    {npy, HEADER("[('a', '<f8', (" VAST VAST ",))]", "(0,)"), FORMAT, "too large"},
    {npy, HEADER("[('a', '|u1', (1,1,1,1,1,1,1,1,1))]", "(1,1,1,1,1,1,1,8)"), LIMIT, "17 dims"},
    {npy, HEADER("[('\\U00110000', '<f8')]", "(1,)"), FORMAT, "makes no sense"},
    {npy, HEADER("[('\\ud800', '<f8')]", "(1,)"), FORMAT, "UTF-8"},
    {npy, HEADER("'<M8[\\\"]'", "(1,)"), UNSUPPORTED, "<M8"},
    {npy, HEADER("'<U2'", "(1,)"), UNSUPPORTED, "not valid Unicode"},
    {npy, HEADER("'|S0'", "(1000000000000,)"), LIMIT, "would take over"},
    {npy, HEADER("'|S8'", "(1,)") " #tdict {}", FORMAT, "only with arrays of numbers"},
    {zip_of, "twin", FORMAT, "twice"},
    {zip_of, "x.npy", FORMAT, "does not start as a .npy"},
    {zip_of, "archive/data.pkl", UNSUPPORTED, "torch.save()"},
    {folder, META(LEAF("../x", "[8]")), TDICT_E_NOT_FOUND, "..%2Fx.memmap"},
    {folder, META("\"..\":{\"type\":\"TensorDict\"}"), TDICT_E_NOT_FOUND, "%2E%2E"},
    {tdz, META(LEAF("../x", "[8]")), FORMAT, "not in the archive"},
    {tdz, META("\".\":{\"type\":\"TensorDict\"}"), FORMAT, "not in the archive"},
    {tdz, META(LEAF("x", "[9]")), FORMAT, "takes 9"},
    {tdz, META("\"x\":7"), FORMAT, "no description"},
    {tdz, "{\"shape\":[]}", FORMAT, "_type"},
};

START_TEST(a_hostile_file_is_refused_with_its_name_and_the_cause)
{
    hostile[_i].write(path, hostile[_i].text);
    assert_cannot_open(hostile[_i].status, hostile[_i].words);
}

/* `start`, `opening` and then `closing` so many times each around `middle`, and `end`. */
static const struct {
    writer *write;
    const char *start, *opening, *middle, *closing, *end;
    int times;
    tdict_status status;
    const char *words;
} bombs[] = {
    {safetensors, "{\"x\":", "[", "", "]", "}", 100000, FORMAT, "too deep"},
    {safetensors, "{\"x\":[", "{},", "1", "", "]}", 1000000, LIMIT, "640 MiB"},
    {consolidated, "{\"x\":[", "[],", "1", "", "]}", 2000000, LIMIT, "640 MiB"},
    {shards, "{\"x\":[", "{},", "1", "", "]}", 1000000, LIMIT, "640 MiB"},
    {folder, "{\"x\":[", "{},", "1", "", "]}", 1000000, LIMIT, "640 MiB"},
    {tdz, "{\"x\":[", "{},", "1", "", "]}", 1000000, LIMIT, "640 MiB"},
    {npy, "{", "        ", "", "", "}", 200000, FORMAT, "too long"},
    {npy, "{'descr':", "[('a',", "'<f8'", ")]", "}", 100000, FORMAT, "nested too deep"},
    {npy, "{'descr':", "(", "'<f8'", ")", "}", 100000, FORMAT, "nested too deep"},
    {consolidated, "",
     "{\"cls_metadata\":{\"batch_size\":[]},\"non_tensors\":{},\"leaves\":{},\"d\":",
     NODE("[]", "", ""), "}", "", 100, LIMIT, "64"},
};

START_TEST(text_that_would_take_too_much_memory_or_stack_is_refused)
{
    AUTO_FREE char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    fputs(bombs[_i].start, out);
    for (int i = -bombs[_i].times; i <= bombs[_i].times; i++)
        fputs(i < 0 ? bombs[_i].opening : i ? bombs[_i].closing : bombs[_i].middle, out);
    fputs(bombs[_i].end, out);
    fclose(out);
    bombs[_i].write(path, text);
    assert_cannot_open(bombs[_i].status, bombs[_i].words);
}

#define CENTRAL(field)                                                                             \
    "PK\1\2", offsetof(tdi_zip_central, field), sizeof((tdi_zip_central){0}.field)
#define END(field) "PK\5\6", offsetof(tdi_zip_end, field), sizeof((tdi_zip_end){0}.field)

/* Positions in encodings[]. */
enum { TDZ = 3, SAFETENSORS, NPY, NPZ, LZ4, DEFLATED_TDZ, DEFLATED_NPZ };

/* Where `mark` first occurs in a saved sample, some bytes further on are changed. */
static const struct {
    int encoding;
    const char *mark;
    size_t offset, size;
    uint32_t value;
    tdict_status status;
    const char *words;
} patches[] = {
    {SAFETENSORS, "", 0, 4, 0x7FFFFFFF, FORMAT, "past the end"},
    {NPY, "NUMPY", 5, 1, 4, UNSUPPORTED, "version 4"},
    {NPY, "NUMPY", 7, 2, 60000, FORMAT, "too long"},
    {LZ4, "TDICTLZ4", 8, 4, 2, FORMAT, "version 2"},
    {NPZ, END(members), 60000, FORMAT, "does not fit"},
    {NPZ, END(members), 1, FORMAT, "more members"},
    {NPZ, END(directory_offset), 0xFFFFFFF0, FORMAT, "does not fit"},
    {NPZ, END(disk), 1, UNSUPPORTED, "split"},
    {NPZ, CENTRAL(offset), 0xFFFFFFF0, FORMAT, "header is not where"},
    {NPZ, CENTRAL(common.flags), 1, UNSUPPORTED, "encrypted"},
    {NPZ, CENTRAL(common.method), 13, UNSUPPORTED, "method 13"},
    {NPZ, CENTRAL(common.name_bytes), 60000, FORMAT, "ends early"},
    {NPZ, CENTRAL(common.size), 0x7FFFFFFF, FORMAT, "larger than"},
    {NPZ, CENTRAL(common.full_size), 0x7FFFFFFF, FORMAT, "cannot expand"},
    {NPZ, CENTRAL(common.crc), 0, FORMAT, "checksum"},
    {NPZ, "obs.npy", 0, 1, 'x', FORMAT, "another name"},
    {TDZ, CENTRAL(common.crc), 0, FORMAT, "checksum"},
    {TDZ, "reach", 0, 1, 'p', FORMAT, "checksum"},
    {DEFLATED_TDZ, CENTRAL(common.crc), 0, FORMAT, "checksum"},
    {DEFLATED_TDZ, CENTRAL(common.full_size), 0xFFFFFFF0, FORMAT, "cannot expand"},
    {DEFLATED_NPZ, CENTRAL(common.size), 20, FORMAT, "ends early"},
    {DEFLATED_NPZ, CENTRAL(common.full_size), 5000, FORMAT, "ends early"},
};

START_TEST(a_damaged_field_is_refused_with_the_name_and_the_cause)
{
    CHOOSE(way, patches[_i].encoding);
    size_t size;
    save_sample_in(way, 1, path);
    AUTO_FREE char *bytes = read_file(path, &size);
    char *found = memmem(bytes, size, patches[_i].mark, strlen(patches[_i].mark));
    ck_assert_ptr_nonnull(found);
    memcpy(found + patches[_i].offset, &patches[_i].value, patches[_i].size);
    write_file(path, bytes, size);
    assert_cannot_open(patches[_i].status, patches[_i].words);
}

START_TEST(a_file_cut_short_anywhere_is_refused)
{
    CHOOSE(way, _i);
    save_sample_in(way, 1, path);
    char cut[PATH_MAX];
    snprintf(cut, sizeof cut, "%s",
             way->format == TDICT_FORMAT_MEMMAP_DIR ? scratch_path("file/next/meta.json") : path);
    for (off_t size = stat_of(cut).st_size; size--;) {
        REQUIRE(truncate(cut, size) == 0, "cannot truncate");
        assert_cannot_open(FORMAT, cut);
    }
}

/* A real bomb: all that the archive says is true, and it is more than there are addresses for. */
START_TEST(data_that_expands_beyond_the_memory_is_an_error_unless_only_described)
{
    CHOOSE(way, _i);
#ifdef SANITIZED
    SKIP("the sanitizer does not run under a limit on addresses");
#endif
    AUTO tdict *td = new_bulk(48L * MIB), *described = NULL;
    OK(save_in(way, td, path));
    char usage[64] = "";
    int fd = open("/proc/self/statm", O_RDONLY);
    ck_assert(read(fd, usage, sizeof usage - 1) > 0 && !close(fd));
    set_soft_limit(RLIMIT_AS, strtoull(usage, NULL, 10) * (uint64_t)getpagesize() + 24L * MIB);
    FAILS(tdict_open(path, NULL, &described), TDICT_E_NO_MEMORY, path);
    OK(tdict_open(path, TDICT_OPTS(tdict_open_opts, .flags = TDICT_STRUCTURE_ONLY), &described));
}

#define BOM "\xEF\xBB\xBF"
#define LOOSE_TENSOR                                                                               \
    "\r\n\t\"x\" : {\r\n\"data_offsets\" : [ 0, 8 ], \"shape\": [8], \"dtype\": \"U8\"}"
#define LOOSE_META                                                                                 \
    BOM "{\r\n  " DENSE_TYPE ",\r\n  \"shape\" : [ ],\r\n\t" LEAF("\\u0078", "[ 8 ]") "\r\n}\r\n"

/* Each has the bytes 1 to 8 in one leaf. */
static const struct {
    writer *write;
    const char *text, *key;
    double values[8];
} ordinary[] = {
    {safetensors,
     "{" LOOSE_TENSOR ",\r\n\"__metadata__\": null}\r\n   ",
     "x",
     {1, 2, 3, 4, 5, 6, 7, 8}},
    {safetensors, BOM " {" LOOSE_TENSOR "}", "x", {1, 2, 3, 4, 5, 6, 7, 8}},
    {safetensors, "{" TENSOR("x", "U16", "[4]", "[0,8]") "}  ", "x", {0x201, 0x403, 0x605, 0x807}},
    {safetensors, "{" TENSOR("x", "U16", "[4]", "[0,8]") "} ", "x", {0x201, 0x403, 0x605, 0x807}},
    {shards,
     BOM "{\r\n \"weight_map\": {\r\n  \"y\": \"two\", \"x\": \"one\"},\r\n \"metadata\": {}}\r\n",
     "y",
     {1, 2, 3, 4, 5, 6, 7, 8}},
    {consolidated,
     BOM "\r\n" NODE("[ 8 ]", "\r\n\t" SPAN("[ 8 ]", " 0, 8, 0"), "") "\r\n",
     "x",
     {1, 2, 3, 4, 5, 6, 7, 8}},
    {folder, LOOSE_META, "x", {1, 2, 3, 4, 5, 6, 7, 8}},
    {tdz, LOOSE_META, "x", {1, 2, 3, 4, 5, 6, 7, 8}},
    {npy,
     "{\"shape\":(2L,4L),\r\n\"fortran_order\":True,\"descr\":\"u1\"}",
     "array",
     {1, 3, 5, 7, 2, 4, 6, 8}},
    {npy, HEADER("'>u2'", "(4,)"), "array", {0x102, 0x304, 0x506, 0x708}},
};

START_TEST(ordinary_variations_open)
{
    ordinary[_i].write(path, ordinary[_i].text);
    AUTO tdict *td = open_as(path, TDICT_READ_ONLY);
    const double *values = ordinary[_i].values;
    assert_values(td, TDICT_KEY(ordinary[_i].key), values, values[7] ? 8 : 4, __LINE__);
}

START_TEST(an_archive_of_a_directory_opens_as_that_directory)
{
    static const char *const members[][2] = {
        {"d/", ""}, {"d/x.memmap", DATA}, {"d/meta.json", LOOSE_META}};
    write_zip(path, members, COUNT(members));
    AUTO tdict *td = open_as(path, TDICT_READ_ONLY);
    ASSERT_VALUES(td, TDICT_KEY("x"), 1, 2, 3, 4, 5, 6, 7, 8);
}

static void note_skipped(const char *entry, void *context)
{
    snprintf(context, NAME_MAX, "%s", entry);
}

START_TEST(a_pickle_is_named_and_can_be_skipped)
{
    static const char *const members[][2] = {
        {"meta.json", META(LEAF("x", "[8]") ",\"model\":{\"type\":\"NonTensorData\"}")},
        {"x.memmap", DATA},
        {"model/meta.json", "{\"_type\":\"<class 'tensordict.tensorclass.NonTensorData'>\"}"},
        {"model/other.pickle", "\x80\4N."}};
    char skipped[NAME_MAX] = "";
    AUTO tdict *td = NULL;
    write_zip(path, members, COUNT(members));
    assert_cannot_open(UNSUPPORTED, "'model' is a Python pickle");
    OK(tdict_open(path,
                  TDICT_OPTS(tdict_open_opts, .flags = TDICT_SKIP_PICKLES, .skipped = note_skipped,
                             .context = skipped),
                  &td));
    ck_assert_str_eq(skipped, "model");
    ck_assert(tdict_contains(td, TDICT_KEY("x")) && !tdict_contains(td, TDICT_KEY("model")));
}

static void link_to(const char *target, const char *name)
{
    ck_assert_int_eq(symlink(target, scratch_path(name)), 0);
}

/* As in a Hugging Face cache, where the files that the links lead to have other names. */
START_TEST(a_sharded_model_of_links_opens_by_its_index_or_its_directory)
{
    static const char *const names[] = {"model/model.safetensors.index.json", "model", "model/"};
    shards(path, INDEX("\"x\":\"1.safetensors\",\"y\":\"2.safetensors\""));
    ck_assert_int_eq(mkdir(scratch_path("model"), 0777), 0);
    link_to("../file", names[0]);
    link_to("../one", "model/1.safetensors");
    link_to("../two", "model/2.safetensors");
    for (int i = 0; i < COUNT(names); i++) {
        AUTO tdict *td = open_as(scratch_path(names[i]), TDICT_READ_ONLY);
        ASSERT_VALUES(td, TDICT_KEY("x"), 1, 2, 3, 4, 5, 6, 7, 8);
        ASSERT_VALUES(td, TDICT_KEY("y"), 1, 2, 3, 4, 5, 6, 7, 8);
    }
}

START_TEST(links_and_trailing_slashes_open)
{
    CHOOSE(way, _i);
    save_sample_in(way, 1, path);
    link_to("file", "link");
    ck_assert(holds_sample_in(way, scratch_path("link"), 1));
    if (way->format != TDICT_FORMAT_MEMMAP_DIR)
        return;
    ck_assert(!rename(scratch_path("file/obs.memmap"), scratch_path("blob")) &&
              !rename(scratch_path("file/meta.json"), scratch_path("text")));
    link_to("../blob", "file/obs.memmap");
    link_to("../text", "file/meta.json");
    ck_assert(holds_sample(scratch_path("file/"), 1) && holds_sample(scratch_path("link//"), 1));
}

static void assert_opens_but_not_to_write(void)
{
    AUTO tdict *td = open_as(path, TDICT_COPY_ON_WRITE), *refused = NULL;
    OK(tdict_fill_(td, OBS, tdict_int(9)));
    ck_assert(holds_sample_in(way, path, 1));
    ck_assert(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE), &refused));
    ck_assert_ptr_nonnull(strstr(tdict_last_error(), path));
}

START_TEST(read_only_files_and_directories_open)
{
    CHOOSE(way, _i);
    if (!geteuid())
        SKIP("permissions do not apply to root");
    save_sample_in(way, 1, path);
    if (way->format == TDICT_FORMAT_MEMMAP_DIR)
        ck_assert_int_eq(chmod(scratch_path("file/obs.memmap"), 0444), 0);
    ck_assert(!chmod(path, 0555) && !chmod(scratch_path(""), 0555));
    assert_opens_but_not_to_write();
    ck_assert(!chmod(path, 0755) && !chmod(scratch_path(""), 0755));
}

START_TEST(read_only_media_open)
{
    CHOOSE(way, _i);
    if (!mount_private_tmpfs(scratch_path(""), 0))
        SKIP(NO_MOUNTS);
    save_sample_in(way, 1, path);
    ck_assert_int_eq(mount(NULL, scratch_path(""), NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL),
                     0);
    assert_opens_but_not_to_write();
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("untrusted");
    TCase *tests = add_case(suite, "untrusted");
    tcase_add_checked_fixture(tests, limit_memory, NULL);
    tcase_add_loop_test(tests, a_hostile_file_is_refused_with_its_name_and_the_cause, 0,
                        COUNT(hostile));
    tcase_add_loop_test(tests, text_that_would_take_too_much_memory_or_stack_is_refused, 0,
                        COUNT(bombs));
    tcase_add_loop_test(tests, a_damaged_field_is_refused_with_the_name_and_the_cause, 0,
                        COUNT(patches));
    add_encoding_test(tests, a_file_cut_short_anywhere_is_refused, 1);
    tcase_add_loop_test(tests,
                        data_that_expands_beyond_the_memory_is_an_error_unless_only_described, LZ4,
                        ENCODINGS);
    tcase_add_loop_test(tests, ordinary_variations_open, 0, COUNT(ordinary));
    tcase_add_test(tests, an_archive_of_a_directory_opens_as_that_directory);
    tcase_add_test(tests, a_pickle_is_named_and_can_be_skipped);
    tcase_add_test(tests, a_sharded_model_of_links_opens_by_its_index_or_its_directory);
    add_encoding_test(tests, links_and_trailing_slashes_open, 1);
    add_encoding_test(tests, read_only_files_and_directories_open, 1);
    add_encoding_test(tests, read_only_media_open, 1);
    return suite;
}
