// The headers and their literal macros work in C++, against the shared library.
#include <cstdio>
#include <cstdlib>
#include <tdict/tdict.h>

static void require(tdict_status status)
{
    if (status) {
        std::fprintf(stderr, "%s\n", tdict_last_error());
        std::exit(EXIT_FAILURE);
    }
}

static bool macros_evaluate_each_argument_once()
{
    int calls = 0;
    auto part = [&] { return calls++, "a"; };
    size_t parts = TDICT_KEY(part(), part()).count;
    size_t terms = TDICT_INDEX(tdict_term_int(calls++), tdict_term_ellipsis()).count;
    terms += TDICT_AT(calls++).count;
    terms += TDICT_RANGE(0, calls++).count;
    int rank = TDICT_SHAPE(calls++).rank;
    return calls == 6 && parts == 2 && terms == 4 && rank == 1;
}

int main()
{
    tdict *td, *picked;
    const float ones[] = {1, 1};
    const int64_t rows[] = {2, 0};
    float got[4];
    size_t length = 3; // not a constant, and so not an int64_t without a cast
    require(tdict_new(TDICT_SHAPE(length), &td));
    require(tdict_add(td, TDICT_KEY("next", "obs"), TDICT_FLOAT32, TDICT_SHAPE(2)));
    require(tdict_fill_(td, TDICT_ROOT, tdict_real(7)));
    require(tdict_set_at_(td, TDICT_KEY("next", "obs"),
                          TDICT_ARRAY(ones, TDICT_FLOAT32, TDICT_SHAPE(2)), TDICT_AT(-1)));
    require(tdict_index_copy(td, TDICT_ROWS(rows, 2), TDICT_IN_SHM(nullptr), &picked));
    require(tdict_read(picked, TDICT_KEY("next", "obs"),
                       TDICT_ARRAY(got, TDICT_FLOAT32, TDICT_SHAPE(2, 2))));
    bool right =
        tdict_is_shared(picked) && got[0] == 1 && got[1] == 1 && got[2] == 7 && got[3] == 7;
    tdict_release(picked);
    require(tdict_exclude(td, std::array<tdict_key, 2>{{TDICT_KEY("a"), TDICT_KEY("next")}}.data(),
                          2, &picked));
    right = right && !tdict_contains(picked, TDICT_KEY("next"));
    tdict_release(picked);
    tdict_release(td);
    return right && macros_evaluate_each_argument_once() ? EXIT_SUCCESS : EXIT_FAILURE;
}
