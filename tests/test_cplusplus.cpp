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
    tdict_release(td);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
