/* Every kind of dict, on each side of every call. */
#include "forms.h"

#include <sys/stat.h>
#include <unistd.h>

#define LABEL TDICT_KEY("next", "label")

/* Unless `seed` is NO_LABELS, give a part a non-tensor value for each element. */
enum { NO_LABELS = -1000 };

static tdict *labelled(tdict *part, int seed)
{
    if (seed != NO_LABELS)
        OK(tdict_set_json_per_element(
            part, LABEL, words("[[%d, \"a\"], [null, [%d]], [\"b\", \"c%d\"]]", seed, seed, seed)));
    return part;
}

static tdict *content_of(int seed, bool has_labels)
{
    return labelled(part_of(seed), has_labels ? seed : NO_LABELS);
}

static tdict *contents_from(int seed, bool has_labels)
{
    tdict *parts[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        parts[rank] = content_of(seed + rank, has_labels);
    return MADE(tdict_stack, parts, (size_t)ranks, 0, NULL);
}

/* The ranks share out the receiving forms. */
START_TEST(any_form_is_sent_to_any_other)
{
    tdict *blank = content_of(-1, _i), *expected = content_of(previous_rank(), _i);
    for (int from = 0; from < FORMS; from++) {
        tdict *source = in_form(from, content_of(me, _i)).td;
        now_trying("%s to a new dict", form_name(from));
        ASSERT_EQUAL(pass_on_anew(source, NULL), expected);
        for (int first = 0; first < FORMS; first += ranks) {
            int to = (first + me) % FORMS;
            now_trying("%s to %s", form_name(from), form_name(to));
            formed target = in_form(to, blank);
            pass_on(source, target.td);
            ASSERT_FORMED(target, to, expected);
        }
    }
}

static void try_collectives(int form, int whole_form, int root, bool has_labels)
{
    now_trying("a part %s and a whole %s", form_name(form), form_name(whole_form));
    tdict *own = content_of(me, has_labels), *all = contents_from(0, has_labels);
    formed part = in_form(form, own);
    formed whole = in_form(whole_form, contents_from(-20, has_labels));
    OK(tdict_mpi_gather_(mpi, whole.td, part.td, root));
    if (me == root)
        ASSERT_FORMED(whole, whole_form, all);
    OK(tdict_mpi_all_gather_(mpi, whole.td, part.td));
    ASSERT_FORMED(whole, whole_form, all);

    OK(tdict_mpi_broadcast_(mpi, part.td, root));
    ASSERT_FORMED(part, form, content_of(root, has_labels));
    OK(tdict_mpi_scatter_(mpi, part.td, whole.td, root));
    ASSERT_FORMED(part, form, own);

    OK(tdict_mpi_all_reduce_(mpi, part.td, TDICT_REDUCE_MAX));
    ASSERT_FORMED(part, form, labelled(part_of(ranks - 1), has_labels ? me : NO_LABELS));
}

START_TEST(all_ranks_have_the_same_form)
{
    for (int form = 0; form < FORMS; form++)
        try_collectives(form, form, form % ranks, _i);
}

START_TEST(each_rank_has_another_form)
{
    for (int first = 0; first < FORMS; first++)
        try_collectives((first + 3 * me) % FORMS, (first + 7 + me) % FORMS, first % ranks, _i);
}

/* The last row ends where the padding starts, but a whole line from its start is the next leaf. */
START_TEST(a_view_of_one_leaf_leaves_the_next_alone)
{
    for (int row = 0; row < 4; row++) {
        tdict *parent = ramp_dict(TDICT_SHAPE(4), A, TDICT_SHAPE(3), 0);
        add_ramp(parent, N_B, TDICT_FLOAT32, TDICT_SHAPE(3), 50);
        parent = copy_of(parent);
        tdict *expected = copy_of(parent),
              *source = ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(3), 90);
        OK(tdict_update_at_(expected, source, TDICT_AT(row), 0));
        pass_on(source, MADE(tdict_index, MADE(tdict_select, parent, KEYS(A), 0), TDICT_AT(row)));
        ASSERT_CONTENTS(parent, contents_text(expected));
    }
}

/* Its members differ in keys, dtypes, feature dims and batch length. */
static tdict *ragged_of(int seed)
{
    tdict *other = ramp_dict(TDICT_SHAPE(5), OBS, TDICT_SHAPE(7), seed);
    add_ramp(other, A, TDICT_UINT8, TDICT_NO_DIMS, seed);
    return MADE(tdict_lazy_stack, DICTS(rows_of(TDICT_SHAPE(2), seed), other), 0);
}

START_TEST(ragged_stacks_stay_ragged)
{
    tdict *td = me % 2 ? ragged_of(9) : copy_of(ragged_of(9));
    pass_on(ragged_of(me), td);
    ASSERT_EQUAL(td, ragged_of(previous_rank()));
    tdict *made = MADE(tdict_mpi_broadcast, mpi, ragged_of(me), 2, NULL);
    ASSERT_BATCH(made, "[2, -1]");
    ASSERT_EQUAL(made, ragged_of(2));
    if (me == 1) /* so that the ranks' layouts differ */
        OK(tdict_set_dim_names(MADE(tdict_member, td, 1), NAMES("time")));
    OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MIN));
    ASSERT_EQUAL(td, ragged_of(0));

    tdict *blanks[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        blanks[rank] = ragged_of(9);
    OK(tdict_mpi_all_gather_(mpi, MADE(tdict_lazy_stack, blanks, (size_t)ranks, 0), ragged_of(me)));
    for (int rank = 0; rank < ranks; rank++)
        ASSERT_EQUAL(blanks[rank], ragged_of(rank));
}

START_TEST(dim_names_go_to_new_dicts_only)
{
    tdict *source = part_of(me), *td = part_of(-1);
    OK(tdict_set_dim_names(source, NAMES(NULL, "time")));
    OK(tdict_set_dim_names(td, NAMES("env", NULL)));
    ASSERT_NAMES(pass_on_anew(source, NULL), "- time");
    pass_on(source, td);
    ASSERT_NAMES(td, "env -");
    ASSERT_EQUAL(td, part_of(previous_rank()));
}

static tdict *hollow(int kind, int seed)
{
    tdict *td = kind == 1 ? rows_of(TDICT_SHAPE(0, 2), seed) : MADE(tdict_new, PART_BATCH);
    if (kind >= 2) {
        OK(tdict_set_dict(td, N, MADE(tdict_new, PART_BATCH)));
        put_zeros(td, ID, TDICT_FLOAT64, TDICT_SHAPE(0, 4));
    }
    if (kind == 3)
        add_ramp(td, A, TDICT_FLOAT32, TDICT_NO_DIMS, seed);
    return copy_of(td);
}

/* No keys; no rows; an empty dict and an empty leaf; and those beside a real one. */
START_TEST(there_may_be_nothing_to_send)
{
    tdict *td = hollow(_i, me), *parts[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        parts[rank] = hollow(_i, rank);
    tdict *all = MADE(tdict_stack, parts, (size_t)ranks, 0, NULL);
    tdict *whole = MADE(tdict_empty_like, all, tdict_batch_size(all), NULL);
    ASSERT_EQUAL(pass_on_anew(td, NULL), parts[previous_rank()]);
    OK(tdict_mpi_all_gather_(mpi, whole, td));
    ASSERT_EQUAL(whole, all);
    ASSERT_EQUAL(MADE(tdict_mpi_scatter, mpi, whole, 1, NULL), parts[me]);
    ASSERT_EQUAL(MADE(tdict_mpi_broadcast, mpi, td, 1, NULL), parts[1]);
    OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MIN));
    ASSERT_EQUAL(td, parts[0]);
}

START_TEST(an_expanded_dict_is_sent_in_full)
{
    tdict *batch = MADE(tdict_expand, part_of(me), TDICT_SHAPE(2, 3, 2));
    tdict *row = part_of(previous_rank());
    ASSERT_EQUAL(pass_on_anew(batch, NULL), MADE(tdict_stack, DICTS(row, row), 0, NULL));
}

/* One leaf of whole lines, which is its own image once it has been mapped or expanded. */
START_TEST(saved_dicts_are_sent_as_they_are_opened)
{
    static const char *const names[] = {
        "a.tdict", "a/", "a.safetensors", "a.npz",
#ifdef HAVE_LZ4
        "a.lz4",
#endif
    };
    for (size_t first = 0; first < COUNT(names); first += (size_t)ranks) {
        const char *path = scratch_path(names[(first + (size_t)me) % COUNT(names)]);
        now_trying("%s", path);
        OK(tdict_save(ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(32), me), path, NULL));
        ASSERT_EQUAL(pass_on_anew(MADE(tdict_open, path, NULL), NULL),
                     ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(32), previous_rank()));
    }
}

static char *bytes_of_file(const tdict *td, size_t *size)
{
    int fd;
    struct stat file;
    OK(tdict_fd(td, &fd));
    ck_assert_int_eq(fstat(fd, &file), 0);
    char *bytes = keep_text(malloc(*size = (size_t)file.st_size));
    ck_assert_int_eq(pread(fd, bytes, *size, 0), file.st_size);
    return bytes;
}

static void assert_file_is_as_if_written(const tdict *td, const tdict *content)
{
    size_t size, expected_size;
    const char *bytes = bytes_of_file(td, &size);
    const char *expected =
        bytes_of_file(MADE(tdict_clone, content, TDICT_IN_FILE(NULL)), &expected_size);
    ck_assert_uint_eq(size, expected_size);
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != expected[i])
            ck_abort_msg("byte %zu of the file is %d", i, bytes[i]);
}

/* Whether from the sender's own padding or, with labels, from a buffer that it has used before. */
START_TEST(the_padding_of_a_file_stays_zero)
{
    tdict *noise = ramp_dict(TDICT_SHAPE(2), A, TDICT_SHAPE(2000), 0.1);
    pass_on_anew(lazy_rows(noise, 0), NULL);
    tdict *source = content_of(me, _i);
    tdict *td = MADE(tdict_clone, content_of(-1, _i), TDICT_IN_FILE(NULL));
    enum { OBS_BYTES = 72, PADDING = 56 };
    memset((char *)address_of(source, OBS) + OBS_BYTES, 0x3F, PADDING);
    pass_on(source, td);
    assert_file_is_as_if_written(td, content_of(previous_rank(), _i));
    OK(tdict_mpi_broadcast_(mpi, me ? td : source, 0));
    if (me)
        assert_file_is_as_if_written(td, content_of(0, _i));
    OK(tdict_mpi_all_reduce_(mpi, me ? td : source, TDICT_REDUCE_MAX));
    if (me)
        assert_file_is_as_if_written(td, content_of(0, _i));
}

void add_form_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "forms");
    tcase_add_loop_test(tests, any_form_is_sent_to_any_other, 0, 2);
    tcase_add_loop_test(tests, all_ranks_have_the_same_form, 0, 2);
    tcase_add_loop_test(tests, each_rank_has_another_form, 0, 2);
    tcase_add_test(tests, a_view_of_one_leaf_leaves_the_next_alone);
    tcase_add_test(tests, ragged_stacks_stay_ragged);
    tcase_add_test(tests, dim_names_go_to_new_dicts_only);
    tcase_add_loop_test(tests, there_may_be_nothing_to_send, 0, 4);
    tcase_add_test(tests, an_expanded_dict_is_sent_in_full);
    tcase_add_test(tests, saved_dicts_are_sent_as_they_are_opened);
    tcase_add_loop_test(tests, the_padding_of_a_file_stays_zero, 0, 2);
}
