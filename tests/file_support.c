#include "file_support.h"

#include "base/crc32.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

void free_text_at(char **text)
{
    free(*text);
}

tdict *new_sample(double first)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(4), &td));
    add_ramp(td, OBS, TDICT_FLOAT32, TDICT_SHAPE(2), first);
    add_ramp(td, REWARD, TDICT_INT64, TDICT_NO_DIMS, first);
    MUST(tdict_set_string(td, TASK, "reach"));
    return td;
}

bool is_sample(const tdict *td, double first)
{
    AUTO tdict *expected = new_sample(first);
    return dicts_equal(td, expected);
}

tdict *new_bulk(int64_t bytes)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(2), &td));
    MUST(tdict_add(td, OBS, TDICT_FLOAT32, TDICT_SHAPE(bytes / 2 / (int64_t)sizeof(float))));
    return td;
}

static size_t bytes_of(const tdict_array *array)
{
    size_t bytes = tdict_dtype_size(array->dtype);
    for (int d = 0; d < array->rank; d++)
        bytes *= (size_t)array->shape[d];
    return bytes;
}

/* Set byte by byte, since float8 cannot be converted to. */
static void add_every_dtype(tdict *td)
{
    for (tdict_dtype dtype = TDICT_BOOL; dtype <= TDICT_FLOAT8_E8M0FNU; dtype++) {
        tdict_key key = TDICT_KEY("dtypes", tdict_dtype_name(dtype));
        tdict_array leaf;
        MUST(tdict_add(td, key, dtype, TDICT_NO_DIMS));
        MUST(tdict_peek(td, key, &leaf));
        for (size_t i = 0; i < bytes_of(&leaf); i++)
            ((uint8_t *)leaf.data)[i] = (uint8_t)(dtype == TDICT_BOOL ? i % 2 : dtype + i);
    }
}

static void add_unlike_stack(tdict *td)
{
    enum { MEMBERS = 3 };
    tdict *members[MEMBERS];
    for (int i = 0; i < MEMBERS; i++) {
        MUST(tdict_new(TDICT_SHAPE(2), &members[i]));
        add_ramp(members[i], TDICT_KEY("ragged"), TDICT_INT16, TDICT_SHAPE(i + 1), 10 * i);
    }
    add_ramp(members[1], TDICT_KEY("own"), TDICT_FLOAT64, TDICT_NO_DIMS, 0.5);
    AUTO tdict *stack = NULL;
    MUST(tdict_lazy_stack(members, MEMBERS, 1, &stack));
    MUST(tdict_set_dict(td, TDICT_KEY("agents"), stack));
    for (int i = 0; i < MEMBERS; i++)
        tdict_release(members[i]);
}

tdict *new_menagerie(void)
{
    static const char *const odd_keys[] = {"", "..", "a/b c%", "観測", "🙂", "\"\\\n"};
    tdict *td;
    AUTO tdict *deeper = NULL, *bare = NULL;
    MUST(tdict_new(TDICT_SHAPE(2, 3), &td));
    add_every_dtype(td);
    add_unlike_stack(td);
    MUST(tdict_new(TDICT_SHAPE(2, 3, 2), &deeper));
    add_ramp(deeper, OBS, TDICT_FLOAT32, TDICT_NO_DIMS, 1);
    MUST(tdict_set_dict(td, TDICT_KEY("a", "deeper"), deeper));
    MUST(tdict_new(TDICT_SHAPE(2, 3), &bare));
    MUST(tdict_set_dict(td, TDICT_KEY("bare"), bare));
    MUST(tdict_add(td, TDICT_KEY("no elements"), TDICT_INT32, TDICT_SHAPE(0, 4)));
    for (int i = 0; i < COUNT(odd_keys); i++)
        add_ramp(td, TDICT_KEY(odd_keys[i]), TDICT_UINT8, TDICT_NO_DIMS, i);
    tdict_key with_nul = {1, (const char *[]){"nul\0inside"}, (size_t[]){10}};
    add_ramp(td, with_nul, TDICT_INT8, TDICT_NO_DIMS, -3);
    MUST(tdict_set_string(td, TASK, "pick \"up\" café"));
    MUST(tdict_set_json_per_element(td, TDICT_KEY("labels"),
                                    "[[\"cat\",null,1.5],[{\"a\":[true]},\"\",-7]]"));
    MUST(tdict_set_dim_names(td, (const char *[]){NULL, "time"}));
    return td;
}

tdict *new_many_leaves(int count)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(2), &td));
    for (int32_t i = 0; i < count; i++) {
        char name[16];
        int32_t values[] = {i, -i};
        snprintf(name, sizeof name, "k%d", i);
        MUST(tdict_add(td, TDICT_KEY(name), TDICT_INT32, TDICT_NO_DIMS));
        MUST(tdict_set_(td, TDICT_KEY(name), TDICT_ARRAY(values, TDICT_INT32, TDICT_SHAPE(2))));
    }
    return td;
}

void assert_many_leaves(const tdict *td, int count)
{
    for (int32_t i = 0; i < count; i++) {
        char name[16];
        tdict_array leaf;
        snprintf(name, sizeof name, "k%d", i);
        MUST(tdict_peek(td, TDICT_KEY(name), &leaf));
        const int32_t *values = leaf.data;
        REQUIRE(values[0] == i && values[1] == -i, "%s is %d, %d", name, values[0], values[1]);
    }
}

uint32_t array_crc32(const tdict_array *row_major)
{
    return tdi_crc32(0, row_major->data, bytes_of(row_major));
}

uint32_t leaf_crc32(const tdict *td, tdict_key key)
{
    tdict_tensor *copy;
    MUST(tdict_get_copy(td, key, &copy));
    uint32_t crc = array_crc32(tdict_tensor_array(copy));
    tdict_tensor_release(copy);
    return crc;
}

static void print_level(const tdict *td, bool sorted, FILE *out);

static void print_entry(const tdict *td, tdict_key key, bool sorted, FILE *out)
{
    tdict_entry_info info;
    MUST(tdict_describe(td, key, &info));
    for (size_t i = 0; i < key.lengths[0]; i++)
        fputc(key.parts[0][i] ? key.parts[0][i] : '^', out);
    fputc('=', out);
    if (info.kind == TDICT_NESTED) {
        AUTO tdict *nested = NULL;
        MUST(tdict_get_dict(td, key, &nested));
        print_level(nested, sorted, out);
    } else if (info.kind == TDICT_LEAF) {
        for (int d = 0; d < info.rank; d++)
            fprintf(out, "%" PRId64 "x", info.shape[d]);
        fprintf(out, "%s:%08x", tdict_dtype_name(info.dtype), leaf_crc32(td, key));
    } else {
        char *json;
        tdict_status status = tdict_get_json(td, key, &json);
        /* The cells of a damaged file need not hold JSON. */
        REQUIRE(status == TDICT_OK || status == TDICT_E_FORMAT, "%s", tdict_last_error());
        fprintf(out, "%s:%s", info.per_element ? "each" : "all", json ? json : "damaged");
        tdict_string_free(json);
    }
    fputc(' ', out);
}

static int by_name(const void *left, const void *right)
{
    const tdict_key *a = left, *b = right;
    return a->lengths[0] != b->lengths[0] ? (int)a->lengths[0] - (int)b->lengths[0]
                                          : memcmp(a->parts[0], b->parts[0], a->lengths[0]);
}

static void print_entries(const tdict *td, bool sorted, FILE *out)
{
    tdict_key_list *list;
    MUST(tdict_keys(td, 0, &list));
    size_t count = tdict_key_list_size(list);
    tdict_key *keys = calloc(count + 1, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = tdict_key_list_at(list, i);
    if (sorted)
        qsort(keys, count, sizeof *keys, by_name);
    for (size_t i = 0; i < count; i++)
        print_entry(td, keys[i], sorted, out);
    free(keys);
    tdict_key_list_release(list);
}

static void print_level(const tdict *td, bool sorted, FILE *out)
{
    tdict_shape batch = tdict_batch_size(td);
    for (int d = 0; d < batch.rank; d++) {
        const char *name = tdict_dim_name(td, d);
        fprintf(out, "[%" PRId64 "%s]", batch.dims[d], name ? name : "");
    }
    int stack_dim = tdict_stack_dim(td);
    if (stack_dim >= 0) {
        fprintf(out, "stack%d(", stack_dim);
        for (int64_t i = 0; i < batch.dims[stack_dim]; i++) {
            AUTO tdict *member = NULL;
            MUST(tdict_member(td, i, &member));
            print_level(member, sorted, out);
        }
    } else {
        fputc('(', out);
        print_entries(td, sorted, out);
    }
    fputc(')', out);
}

void print_contents(const tdict *td, FILE *out)
{
    print_level(td, false, out);
}

static char *contents_of(const tdict *td, bool sorted)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    print_level(td, sorted, out);
    fclose(out);
    return text;
}

static void compare_contents(const tdict *td, const tdict *expected, bool sorted)
{
    AUTO_FREE char *found = contents_of(td, sorted), *wanted = contents_of(expected, sorted);
    ck_assert_msg(strcmp(found, wanted) == 0, "found %.1800s\nexpected %.1800s", found, wanted);
}

void assert_same_contents(const tdict *td, const tdict *expected)
{
    compare_contents(td, expected, false);
}

void assert_same_entries(const tdict *td, const tdict *expected)
{
    compare_contents(td, expected, true);
}

static void assert_read_only(tdict *td, const tdict *source)
{
    AUTO tdict *row = NULL;
    tdict_array leaf;
    OK(tdict_index(td, TDICT_AT(0), &row));
    FAILS(tdict_zero_(row), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_copy_(td, source), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_fill_(td, REWARD, tdict_int(9)), TDICT_E_READ_ONLY, "reward");
    FAILS(tdict_set_string_(td, TASK, "push"), TDICT_E_READ_ONLY, "task");
    OK(tdict_peek(td, OBS, &leaf));
    ck_assert(leaf.flags & TDICT_ARRAY_READ_ONLY);
}

void assert_access(tdict *td, tdict *owner, tdict_access access)
{
    ck_assert(tdict_is_locked(td));
    ck_assert(is_sample(td, 1));
    AUTO tdict *source = new_sample(50);
    OK(tdict_delete(source, TASK));
    if (access == TDICT_READ_ONLY)
        assert_read_only(td, source);
    else
        OK(tdict_copy_(td, source));
    ck_assert(is_sample(td, access == TDICT_READ_ONLY ? 1 : 50));
    ck_assert(is_sample(owner, access == TDICT_READ_WRITE ? 50 : 1));

    OK(tdict_fill_(owner, REWARD, tdict_int(7)));
    if (access == TDICT_COPY_ON_WRITE)
        ASSERT_VALUES(td, REWARD, 50, 51, 52, 53);
    else
        ASSERT_VALUES(td, REWARD, 7, 7, 7, 7);
}

tdict *open_as(const char *path, tdict_access access)
{
    tdict *td;
    MUST(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = access), &td));
    return td;
}

tdict_status save_as(const tdict *td, const char *path, tdict_format format)
{
    return tdict_save(td, path, TDICT_OPTS(tdict_save_opts, .format = format));
}

bool holds_sample(const char *path, double first)
{
    AUTO tdict *td = open_as(path, TDICT_READ_ONLY);
    return is_sample(td, first);
}

const encoding encodings[ENCODINGS] = {
    {"a.tdict", TDICT_FORMAT_NATIVE, 0, true, true},
    {"a/", TDICT_FORMAT_MEMMAP_DIR, 0, true, true},
    {"a.consolidated", TDICT_FORMAT_CONSOLIDATED, 0, true, true},
    {"a.tdz", TDICT_FORMAT_TDZ, 0, true, false},
    {"a.safetensors", TDICT_FORMAT_SAFETENSORS, 0, true, true},
    {"a.npy", TDICT_FORMAT_NPY, 0, true, true},
    {"a.npz", TDICT_FORMAT_NPZ, 0, true, false},
    {"a.tdict.lz4", TDICT_FORMAT_LZ4, 0, false, false},
    {"deflated.tdz", TDICT_FORMAT_TDZ, TDICT_DEFLATE, false, false},
    {"deflated.npz", TDICT_FORMAT_NPZ, TDICT_DEFLATE, false, false},
};

const char *lack_of(const encoding *way)
{
#ifndef HAVE_LZ4
    if (way->format == TDICT_FORMAT_LZ4)
        return "this build has no liblz4";
#endif
#ifndef HAVE_ZLIB
    if (way->flags & TDICT_DEFLATE)
        return "this build has no zlib";
#endif
    (void)way;
    return NULL;
}

tdict_status save_in(const encoding *way, const tdict *td, const char *path)
{
    return tdict_save(td, path,
                      TDICT_OPTS(tdict_save_opts, .format = way->format, .flags = way->flags));
}

tdict *new_sample_for(const encoding *way, double first)
{
    tdict *td = new_sample(first);
    if (way->format == TDICT_FORMAT_NPY)
        MUST(tdict_delete(td, REWARD));
    return td;
}

void save_sample_in(const encoding *way, double first, const char *path)
{
    AUTO tdict *td = new_sample_for(way, first);
    MUST(save_in(way, td, path));
}

bool holds_sample_in(const encoding *way, const char *path, double first)
{
    AUTO tdict *td = open_as(path, TDICT_READ_ONLY), *expected = new_sample_for(way, first);
    return dicts_equal(td, expected);
}

tdict *new_noise(int64_t rows, int64_t row_bytes)
{
    static uint64_t state = 1;
    tdict *td;
    tdict_array leaf;
    MUST(tdict_new(TDICT_SHAPE(rows), &td));
    MUST(tdict_add(td, OBS, TDICT_UINT8, TDICT_SHAPE(row_bytes)));
    MUST(tdict_peek(td, OBS, &leaf));
    for (int64_t i = 0; i < rows * row_bytes; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        ((uint8_t *)leaf.data)[i] = (uint8_t)(state >> 56);
    }
    return td;
}

void assert_refused(const char *path, tdict_status status, const char *words)
{
    uint32_t before = fingerprint(path);
    for (tdict_access access = 0; access <= TDICT_COPY_ON_WRITE; access++) {
        tdict *td = (tdict *)&before;
        tdict_status got = tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = access), &td);
        const char *message = tdict_last_error();
        REQUIRE(got == status && !td && strstr(message, path) && strstr(message, words),
                "expected %s and \"%s\", got %s: %s", tdict_status_name(status), words,
                tdict_status_name(got), message);
    }
    REQUIRE(fingerprint(path) == before, "opening '%s' changed it", path);
}

struct stat stat_of(const char *path)
{
    struct stat file;
    REQUIRE(lstat(path, &file) == 0, "'%s' is missing", path);
    return file;
}

bool exists(const char *path)
{
    struct stat file;
    return lstat(path, &file) == 0;
}

char *read_file(const char *path, size_t *size)
{
    size_t length = (size_t)stat_of(path).st_size;
    char *data = calloc(length + 1, 1);
    int fd = open(path, O_RDONLY);
    REQUIRE(data && read(fd, data, length) == (ssize_t)length, "cannot read '%s'", path);
    close(fd);
    if (size)
        *size = length;
    return data;
}

/* Without O_TRUNC, after which some file systems write the file to disk on close. */
void write_file(const char *path, const void *data, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT, 0666);
    REQUIRE(write(fd, data, size) == (ssize_t)size && ftruncate(fd, (off_t)size) == 0,
            "cannot write '%s'", path);
    close(fd);
}

void write_text(const char *path, const char *text)
{
    write_file(path, text, strlen(text));
}

static const char *next_name(DIR *listing)
{
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            return entry->d_name;
    closedir(listing);
    return NULL;
}

static DIR *list_names(const char *directory)
{
    DIR *listing = opendir(directory);
    REQUIRE(listing, "cannot list '%s'", directory);
    return listing;
}

uint32_t fingerprint(const char *path)
{
    mode_t mode = stat_of(path).st_mode;
    if (S_ISREG(mode)) {
        size_t size;
        AUTO_FREE char *data = read_file(path, &size);
        return tdi_crc32(mode, data, size);
    }
    if (!S_ISDIR(mode))
        return mode;
    uint32_t sum = mode; /* a sum, since names come in any order */
    DIR *listing = list_names(path);
    for (const char *name; (name = next_name(listing));) {
        char inner[PATH_MAX];
        snprintf(inner, sizeof inner, "%s/%s", path, name);
        sum += tdi_crc32(fingerprint(inner), name, strlen(name));
    }
    return sum;
}

void remove_tree(const char *path)
{
    if (remove(path) == 0 || errno == ENOENT)
        return;
    DIR *listing = list_names(path);
    for (const char *name; (name = next_name(listing));) {
        char inner[PATH_MAX];
        snprintf(inner, sizeof inner, "%s/%s", path, name);
        remove_tree(inner);
    }
    REQUIRE(rmdir(path) == 0, "cannot remove '%s'", path);
}

int count_names(const char *directory)
{
    int count = 0;
    for (DIR *listing = list_names(directory); next_name(listing);)
        count++;
    return count;
}

int count_descriptors(void)
{
    return count_names("/proc/self/fd");
}

/* Only those of files and segments: the allocator's own come and go. */
int count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    ck_assert_ptr_nonnull(maps);
    int count = 0;
    for (char line[PATH_MAX + 128]; fgets(line, sizeof line, maps);)
        count += strchr(line, '/') != NULL;
    fclose(maps);
    return count;
}

uint64_t set_soft_limit(int resource, uint64_t limit)
{
    struct rlimit limits;
    REQUIRE(getrlimit(resource, &limits) == 0, "cannot read limit %d", resource);
    uint64_t previous = limits.rlim_cur;
    limits.rlim_cur = limit;
    REQUIRE(setrlimit(resource, &limits) == 0, "cannot set limit %d", resource);
    return previous;
}

static bool write_setting(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);
    bool written = write(fd, text, strlen(text)) > 0;
    close(fd);
    return written;
}

/* An ordinary user may mount inside a user namespace, and stays the same user there. */
static bool enter_user_namespace(void)
{
    char uids[32], gids[32];
    snprintf(uids, sizeof uids, "%u %u 1", geteuid(), geteuid());
    snprintf(gids, sizeof gids, "%u %u 1", getegid(), getegid());
    return unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_setting("/proc/self/uid_map", uids) &&
           write_setting("/proc/self/setgroups", "deny") &&
           write_setting("/proc/self/gid_map", gids);
}

bool mount_private_tmpfs(const char *directory, int64_t bytes)
{
    char options[32];
    snprintf(options, sizeof options, "size=%" PRId64, bytes);
    /* Without MS_PRIVATE the mount would spread to the rest of the machine. */
    return (unshare(CLONE_NEWNS) == 0 || enter_user_namespace()) &&
           mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", directory, "tmpfs", 0, options) == 0;
}

void assert_child_killed(pid_t child)
{
    int status = 0;
    ck_assert_int_eq(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    ck_assert_msg(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL,
                  "the child ended with status 0x%x", (unsigned)status);
}

void kill_at_random(void (*step)(void), int microseconds)
{
    static unsigned seed = 1;
    int started[2];
    ck_assert_int_eq(pipe(started), 0);
    pid_t child = fork();
    ck_assert_int_ge(child, 0);
    close(started[1]);
    if (!child)
        for (;;)
            step();
    char none;
    ssize_t received = read(started[0], &none, 1);
    usleep((useconds_t)(rand_r(&seed) % microseconds));
    kill(child, SIGKILL);
    assert_child_killed(child);
    ck_assert_int_eq(received, 0);
    close(started[0]);
}
