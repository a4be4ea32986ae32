/* Dicts in the native single file. */
#include "support/files.h"

#include "dict/arena/format.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#define GOLDEN data_path("native-v1.tdict")

enum { MIB = 1 << 20 };

static char directory[PATH_MAX], path[PATH_MAX];

static void choose_path(void)
{
    snprintf(directory, sizeof directory, "%s", scratch_path(""));
    snprintf(path, sizeof path, "%s", scratch_path("dict.tdict"));
}

static void save_sample(double first)
{
    AUTO tdict *td = new_sample(first);
    OK(tdict_save(td, path, NULL));
}

static int64_t reserved_bytes(void)
{
    return stat_of(path).st_blocks * 512;
}

static bool can_reserve(int64_t bytes)
{
    int fd = creat(path, 0600);
    bool reserved = fallocate(fd, 0, 0, bytes) == 0 && reserved_bytes() >= bytes;
    close(fd);
    unlink(path);
    return reserved;
}

static tdict_status new_sparse(const tdict *like, int64_t rows, tdict **out)
{
    return tdict_empty_like(like, TDICT_SHAPE(rows),
                            TDICT_OPTS(tdict_place, .backing = TDICT_FILE, .name = path,
                                       .flags = TDICT_SPARSE | TDICT_REPLACE),
                            out);
}

START_TEST(a_file_without_a_path_is_common_to_forks_and_has_no_name)
{
    setenv("TMPDIR", directory, 1);
    AUTO tdict *td = new_sample(1);
    OK(tdict_memmap_(td, NULL));
    ck_assert(tdict_is_memmap(td) && tdict_is_locked(td) && !tdict_is_shared(td));
    ck_assert_int_eq(count_names(directory), 0);
    pid_t child = fork();
    if (!child)
        _exit(tdict_fill_(td, REWARD, tdict_int(9)));
    assert_child_succeeds(child);
    ASSERT_VALUES(td, REWARD, 9, 9, 9, 9);
    OK(tdict_flush(td));
    FAILS(tdict_share_memory_(td, NULL), TDICT_E_STATE, "clone");
    FAILS(tdict_memmap_(td, path), TDICT_E_STATE, "clone");

    AUTO tdict *other = new_sample(1);
    setenv("TMPDIR", scratch_path("absent"), 1);
    FAILS(tdict_memmap_(other, NULL), TDICT_E_NOT_FOUND, "absent");
}

START_TEST(opening_gives_the_access_asked_for)
{
    AUTO tdict *owner = new_sample(1);
    OK(tdict_memmap_(owner, path));
    AUTO tdict *td = open_as(path, _i);
    ck_assert(tdict_is_memmap(td));
    assert_access(td, owner, _i);
    if (_i == TDICT_COPY_ON_WRITE)
        FAILS(tdict_flush(td), TDICT_E_STATE, "copy-on-write");
    else
        OK(tdict_flush(td));
}

START_TEST(writes_outlast_the_dict)
{
    AUTO tdict *expected = new_sample(50);
    tdict *td = new_sample(1);
    OK(tdict_set_string(expected, TASK, "push"));
    OK(tdict_memmap_(td, path));
    OK(tdict_copy_(td, expected));
    OK(tdict_flush(td));
    tdict_release(td);
    AUTO tdict *reopened = NULL;
    OK(tdict_open(path, NULL, &reopened));
    assert_same_contents(reopened, expected);
    FAILS(tdict_zero_(reopened), TDICT_E_READ_ONLY, "read-only");
}

START_TEST(a_descriptor_of_the_file_attaches_and_stays_the_callers)
{
    save_sample(1);
    AUTO tdict *td = NULL;
    int fd = open(path, O_RDONLY);
    FAILS(tdict_attach_fd(fd, TDICT_READ_WRITE, &td), TDICT_E_OS, "descriptor");
    OK(tdict_attach_fd(fd, TDICT_READ_ONLY, &td));
    ck_assert_int_eq(close(fd), 0);
    ck_assert(is_sample(td, 1));
}

START_TEST(saving_over_the_mapped_file_keeps_old_views_whole)
{
    save_sample(1);
    AUTO tdict *td = open_as(path, TDICT_READ_WRITE), *odd_rows = NULL, *copy = NULL;
    OK(tdict_sub(td, TDICT_ROWS(((int64_t[]){3, 1}), 2), &odd_rows));
    OK(tdict_clone(odd_rows, NULL, &copy));
    OK(tdict_save(copy, path, NULL));
    ck_assert(is_sample(td, 1));
    OK(tdict_zero_(td));
    FAILS(tdict_flush(td), TDICT_E_STATE, "replaced");
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    ASSERT_VALUES(saved, OBS, 7, 8, 3, 4);
    ck_assert_int_eq(count_names(directory), 1);
}

START_TEST(a_save_clears_what_a_killed_one_left)
{
    save_sample(1);
    char left[2 * PATH_MAX];
    snprintf(left, sizeof left, "%s/.%s.tdict-save", directory, strrchr(path, '/') + 1);
    write_text(left, "from a saver that died before its rename");
    save_sample(2);
    ck_assert(holds_sample(path, 2));
    ck_assert_int_eq(count_names(directory), 1);
}

START_TEST(a_save_replaces_only_what_it_may)
{
    AUTO tdict *td = new_sample(50);
    const tdict_save_opts *exclusive = TDICT_OPTS(tdict_save_opts, .flags = TDICT_NO_REPLACE);
    save_sample(1);
    FAILS(tdict_save(td, path, exclusive), TDICT_E_EXISTS, path);
    ck_assert(holds_sample(path, 1));
    OK(tdict_save(td, scratch_path("new"), exclusive));
    FAILS(save_as(td, directory, TDICT_FORMAT_NATIVE), TDICT_E_EXISTS, "not a regular file");
    FAILS(tdict_save(td, scratch_path("absent/dict"), NULL), TDICT_E_NOT_FOUND, "absent");
    ck_assert_int_eq(count_names(directory), 2);
}

START_TEST(permissions_follow_the_umask_and_survive_a_save)
{
    umask(022);
    save_sample(1);
    ck_assert_uint_eq(stat_of(path).st_mode & 07777, 0644);
    ck_assert_int_eq(chmod(path, 0600), 0);
    save_sample(50);
    ck_assert_uint_eq(stat_of(path).st_mode & 07777, 0600);
}

START_TEST(blocks_are_reserved_unless_the_file_is_to_be_sparse)
{
    if (!can_reserve(8 * MIB))
        SKIP("this file system does not reserve blocks");
    AUTO tdict *like = new_bulk(8 * MIB), *full = NULL, *sparse = NULL, *still_sparse = NULL;
    OK(tdict_empty_like(like, TDICT_SHAPE(2), TDICT_IN_FILE(path), &full));
    ck_assert_int_ge(reserved_bytes(), 8 * MIB);
    OK(new_sparse(like, 2, &sparse));
    OK(tdict_open(path,
                  TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE, .flags = TDICT_SPARSE),
                  &still_sparse));
    ck_assert_int_lt(reserved_bytes(), 4 * MIB);
    tdict_release(open_as(path, TDICT_READ_WRITE));
    ck_assert_int_ge(reserved_bytes(), 8 * MIB);
}

START_TEST(a_sparse_file_can_be_larger_than_ram)
{
    struct sysinfo system;
    ck_assert_int_eq(sysinfo(&system), 0);
    int64_t bytes = 2 * (int64_t)(system.totalram + system.totalswap) * system.mem_unit;
    AUTO tdict *sample = new_sample(1), *td = NULL, *reopened = NULL, *tail = NULL;
    OK(new_sparse(sample, bytes / 16, &td));
    OK(tdict_update_at_(td, sample, TDICT_RANGE(-4, TDICT_END), 0));
    OK(tdict_flush(td));
    OK(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = _i, .flags = TDICT_SPARSE),
                  &reopened));
    OK(tdict_index(reopened, TDICT_RANGE(-5, TDICT_END), &tail));
    ASSERT_VALUES(tail, REWARD, 0, 1, 2, 3, 4);
    ck_assert_int_gt(stat_of(path).st_size, bytes);
    ck_assert_int_lt(reserved_bytes(), 16 * MIB);
}

START_TEST(a_full_disk_is_an_error_with_the_sizes)
{
    if (!mount_private_tmpfs(directory, MIB))
        SKIP(NO_MOUNTS);
    AUTO tdict *td = new_bulk(2 * MIB), *sparse = NULL, *reopened = NULL;
    FAILS(tdict_memmap_(td, path), TDICT_E_NO_SPACE, "2097344 bytes: 1048576 are free");
    ck_assert(tdict_backing_of(td) == TDICT_HEAP && !exists(path));
    save_sample(1);
    FAILS(tdict_save(td, path, NULL), TDICT_E_NO_SPACE, path);
    ck_assert(holds_sample(path, 1));
    ck_assert_int_eq(count_names(directory), 1);
    OK(new_sparse(td, 2, &sparse));
    FAILS(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE), &reopened),
          TDICT_E_NO_SPACE, path);
}

START_TEST(the_file_size_limit_is_an_error_and_not_a_signal)
{
    AUTO tdict *td = new_bulk(2 * MIB), *sparse = NULL;
    set_soft_limit(RLIMIT_FSIZE, MIB);
    FAILS(tdict_save(td, path, NULL), TDICT_E_LIMIT, "ulimit -f");
    FAILS(new_sparse(td, 2, &sparse), TDICT_E_LIMIT, "ulimit -f");
    ck_assert_int_eq(count_names(directory), 0);
}

START_TEST(what_is_not_a_native_file_is_refused_by_name)
{
    tdict *td;
    FAILS(tdict_open(path, NULL, &td), TDICT_E_NOT_FOUND, path);
    ck_assert_int_eq(mkfifo(path, 0600), 0);
    assert_refused(path, TDICT_E_FORMAT, "not a regular file");
    unlink(path);
    write_text(path, "some other kind of file");
    assert_refused(path, TDICT_E_FORMAT, "not a tdict file");
}

START_TEST(a_file_of_any_other_length_is_refused)
{
    size_t size;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    for (size_t length = 0; length <= size + 1; length++) {
        write_file(path, bytes, length);
        if (length != size)
            assert_refused(path, TDICT_E_FORMAT, length ? "damaged" : "empty");
    }
}

static tdi_header header_of(const char *bytes)
{
    tdi_header header;
    memcpy(&header, bytes, sizeof header);
    return header;
}

static void write_with_right_checksum(char *bytes, size_t size)
{
    tdi_header header = header_of(bytes);
    if (header.tree_bytes <= size - sizeof header)
        header.checksum = tdi_header_checksum(header, bytes + sizeof header);
    memcpy(bytes, &header, sizeof header);
    write_file(path, bytes, size);
}

START_TEST(a_flipped_bit_in_the_header_or_tree_is_refused)
{
    size_t size;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    uint8_t *raw = (uint8_t *)bytes;
    size_t described = sizeof(tdi_header) + header_of(bytes).tree_bytes;
    for (size_t at = 0; at < described; at++) {
        raw[at] ^= 1u << at % 8;
        write_file(path, bytes, size);
        raw[at] ^= 1u << at % 8;
        assert_refused(path, TDICT_E_FORMAT, "");
    }
}

/* Returns whether it opened. Every entry is then read, and none may lie over the header or tree. */
static bool opens_safely(FILE *sink)
{
    AUTO tdict *td = NULL;
    uint32_t before = fingerprint(path);
    tdict_status status =
        tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE), &td);
    REQUIRE(fingerprint(path) == before, "opening changed the file");
    if (status) {
        REQUIRE(status == TDICT_E_FORMAT && strstr(tdict_last_error(), path), "%s: %s",
                tdict_status_name(status), tdict_last_error());
        return false;
    }
    print_contents(td, sink);
    MUST(tdict_zero_(td));
    tdict_release(open_as(path, TDICT_READ_ONLY));
    return true;
}

static const uint8_t flips[] = {0x01, 0x02, 0x40, 0xFF};

START_TEST(damage_under_a_right_checksum_is_refused_or_harmless)
{
    size_t size, opened = 0;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    uint8_t *raw = (uint8_t *)bytes;
    size_t described = sizeof(tdi_header) + header_of(bytes).tree_bytes;
    FILE *sink = fopen("/dev/null", "w");
    for (size_t at = 0; at < described; at++) {
        raw[at] ^= flips[_i];
        write_with_right_checksum(bytes, size);
        raw[at] ^= flips[_i];
        opened += opens_safely(sink);
    }
    fclose(sink);
    /* Both outcomes occur, so the repair does get the damage past the checksum. */
    ck_assert(opened > sizeof(tdi_header) && opened < described);
}

START_TEST(a_later_format_version_is_refused)
{
    size_t size;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    bytes[offsetof(tdi_header, version)] = 5;
    write_with_right_checksum(bytes, size);
    assert_refused(path, TDICT_E_FORMAT, "format version 5");
}

START_TEST(an_unknown_role_is_refused)
{
    size_t size;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    bytes[offsetof(tdi_header, role)] = 99;
    write_with_right_checksum(bytes, size);
    assert_refused(path, TDICT_E_FORMAT, "role 99");
}

START_TEST(a_file_of_version_1_still_opens)
{
    AUTO tdict *td = open_as(GOLDEN, TDICT_READ_ONLY), *expected = new_menagerie();
    assert_same_contents(td, expected);
    AUTO tdict *agents = NULL, *agent = NULL;
    OK(tdict_get_dict(td, TDICT_KEY("agents"), &agents));
    OK(tdict_member(agents, 1, &agent));
    ASSERT_VALUES(agent, TDICT_KEY("ragged"), 10, 11, 12, 13);
    ASSERT_VALUES(agent, TDICT_KEY("own"), 0.5, 1.5);
    ASSERT_VALUES(td, TDICT_KEY("観測"), 3, 4, 5, 6, 7, 8);
    ck_assert_pstr_eq(tdict_dim_name(td, 0), NULL);
    ck_assert_pstr_eq(tdict_dim_name(agents, 1), "time");
    char *labels;
    OK(tdict_get_json(td, TDICT_KEY("labels"), &labels));
    ck_assert_str_eq(labels, "[[\"cat\",null,1.5],[{\"a\":[true]},\"\",-7]]");
    tdict_string_free(labels);
}

START_TEST(saving_gives_the_bytes_of_version_1)
{
    AUTO tdict *td = _i ? open_as(GOLDEN, TDICT_READ_ONLY) : new_menagerie();
    OK(tdict_save(td, path, NULL));
    size_t size, golden_size;
    AUTO_FREE char *bytes = read_file(path, &size), *golden = read_file(GOLDEN, &golden_size);
    ck_assert_uint_eq(size, golden_size);
    for (size_t at = size; at--;) /* backwards, as the checksum would tell nothing */
        REQUIRE(bytes[at] == golden[at], "byte %zu differs", at);
}

START_TEST(many_leaves_need_no_more_descriptors_or_mappings)
{
    set_soft_limit(RLIMIT_NOFILE, DESCRIPTOR_LIMIT);
    AUTO tdict *td = new_many_leaves(MANY_LEAVES);
    int descriptors = count_descriptors(), mappings = count_mappings();
    OK(tdict_memmap_(td, path));
    AUTO tdict *reopened = open_as(path, TDICT_READ_WRITE);
    assert_many_leaves(reopened, MANY_LEAVES);
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert_int_eq(count_mappings(), mappings + 3); /* with a page that follows renames */
}

START_TEST(a_live_dict_replaces_a_file_only_when_asked)
{
    save_sample(1);
    AUTO tdict *td = new_sample(50), *made = NULL;
    FAILS(tdict_empty_like(td, TDICT_SHAPE(4), TDICT_IN_FILE(path), &made), TDICT_E_EXISTS, path);
    FAILS(tdict_memmap_(td, path), TDICT_E_EXISTS, path);
    ck_assert(holds_sample(path, 1));
    OK(tdict_move_(
        td, TDICT_OPTS(tdict_place, .backing = TDICT_FILE, .name = path, .flags = TDICT_REPLACE)));
    ck_assert(holds_sample(path, 50));
}

/* Entries that are read together share blocks of memory, unless their keys are long. */
START_TEST(an_entry_outlasts_those_that_were_read_with_it)
{
    enum { KEYS = 300 };
    char name[KEYS + 1] = "";
    AUTO tdict *made = NULL;
    OK(tdict_new(TDICT_SHAPE(2), &made));
    for (int i = 0; i < KEYS; i++) {
        name[i] = 'k';
        OK(tdict_add(made, TDICT_KEY(name), TDICT_INT32, TDICT_SHAPE(i + 1)));
    }
    OK(tdict_save(made, path, NULL));
    for (int length = KEYS; length > 0; length -= 23) {
        tdict *opened;
        AUTO tdict *kept = NULL;
        tdict_entry_info info;
        name[length] = '\0';
        OK(tdict_open(path, NULL, &opened));
        OK(tdict_select(opened, &TDICT_KEY(name), 1, 0, &kept));
        tdict_release(opened);
        OK(tdict_describe(kept, TDICT_KEY(name), &info));
        ck_assert_int_eq(info.shape[1], length);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("native file");
    TCase *tests = add_case(suite, "files");
    tcase_add_checked_fixture(tests, choose_path, NULL);
    tcase_add_test(tests, a_file_without_a_path_is_common_to_forks_and_has_no_name);
    tcase_add_loop_test(tests, opening_gives_the_access_asked_for, 0, ACCESS_MODES);
    tcase_add_test(tests, writes_outlast_the_dict);
    tcase_add_test(tests, an_entry_outlasts_those_that_were_read_with_it);
    tcase_add_test(tests, a_descriptor_of_the_file_attaches_and_stays_the_callers);
    tcase_add_test(tests, saving_over_the_mapped_file_keeps_old_views_whole);
    tcase_add_test(tests, a_save_replaces_only_what_it_may);
    tcase_add_test(tests, permissions_follow_the_umask_and_survive_a_save);
    tcase_add_test(tests, blocks_are_reserved_unless_the_file_is_to_be_sparse);
    tcase_add_loop_test(tests, a_sparse_file_can_be_larger_than_ram, 0, ACCESS_MODES);
    tcase_add_test(tests, a_full_disk_is_an_error_with_the_sizes);
    tcase_add_test(tests, the_file_size_limit_is_an_error_and_not_a_signal);
    tcase_add_test(tests, what_is_not_a_native_file_is_refused_by_name);
    tcase_add_test(tests, a_file_of_any_other_length_is_refused);
    tcase_add_test(tests, a_flipped_bit_in_the_header_or_tree_is_refused);
    tcase_add_loop_test(tests, damage_under_a_right_checksum_is_refused_or_harmless, 0,
                        COUNT(flips));
    tcase_add_test(tests, a_save_clears_what_a_killed_one_left);
    tcase_add_test(tests, a_later_format_version_is_refused);
    tcase_add_test(tests, an_unknown_role_is_refused);
    tcase_add_test(tests, a_file_of_version_1_still_opens);
    tcase_add_loop_test(tests, saving_gives_the_bytes_of_version_1, 0, 2);
    tcase_add_test(tests, many_leaves_need_no_more_descriptors_or_mappings);
    tcase_add_test(tests, a_live_dict_replaces_a_file_only_when_asked);
    return suite;
}
