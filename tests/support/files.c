#include "files.h"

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
    ck_assert(leaf.flags & TDICT_NO_WRITE);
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
