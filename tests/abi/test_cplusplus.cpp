// The headers, their literal macros and callbacks that throw, in C++ against the shared library.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <sys/resource.h>
#include <sys/wait.h>
#include <tdict/tdict.h>
#include <unistd.h>
#include <vector>

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(bool holds, const char *condition, int line)
{
    if (!holds) {
        std::fprintf(stderr, "line %d: not true: %s\n", line, condition);
        std::exit(EXIT_FAILURE);
    }
}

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

static const tdict_key global_key = TDICT_KEY("global");

// The inner calls evaluate the same macros while the outer ones' values are still needed.
static void literals_last_to_the_end_of_their_block(int depth)
{
    const std::string name = std::to_string(depth);
    const int64_t rows[] = {depth};
    auto shape = TDICT_SHAPE(4, depth);
    tdict_shape assigned;
    assigned = TDICT_SHAPE(depth, 5);
    std::vector<tdict_key> keys{TDICT_KEY("a", name.c_str()), TDICT_KEY("b", "c")};
    tdict_idx at = TDICT_AT(depth), range = TDICT_RANGE(1, depth);
    auto array = TDICT_ARRAY(rows, TDICT_INT64, TDICT_SHAPE(1));
    const tdict_place *place = TDICT_IN_SHM(name.c_str()), *heap = TDICT_IN_HEAP;
#if __cplusplus >= 202002L
    auto opts = TDICT_OPTS(tdict_pool_opts, .workers = depth);
#endif
    if (depth)
        literals_last_to_the_end_of_their_block(depth - 1);
    CHECK(shape.rank == 2 && shape.dims[0] == 4 && shape.dims[1] == depth);
    CHECK(assigned.dims[0] == depth && assigned.dims[1] == 5);
    CHECK(keys[0].parts[1] == name && !std::strcmp(keys[1].parts[1], "c"));
    CHECK(at.terms[0].start == depth && range.terms[0].stop == depth);
    CHECK(array->data == rows && array->shape[0] == 1);
    CHECK(place->name == name && heap->backing == TDICT_HEAP);
    CHECK(!std::strcmp(global_key.parts[0], "global"));
#if __cplusplus >= 202002L
    CHECK(opts->workers == depth);
#endif
}

static tdict_shape matrix(int rows, int columns)
{
    return TDICT_SHAPE(rows, columns);
}

// More of them than are interned, and the last still lasts for its block.
static void shapes_and_keys_can_be_kept()
{
    std::vector<tdict_shape> shapes;
    std::vector<tdict_key> keys;
    for (const char *name : {"a", "b"}) {
        shapes.push_back(matrix(*name, 3));
        keys.push_back(TDICT_KEY("next", name));
    }
    for (int rows = 0; rows < 20000; rows++) {
        auto shape = TDICT_SHAPE(rows, 7);
        CHECK(shape.dims[0] == rows);
    }
    CHECK(shapes[0].dims[0] == 'a' && shapes[1].dims[0] == 'b');
    CHECK(*keys[0].parts[1] == 'a' && *keys[1].parts[1] == 'b');
}

// A process in which an exception got past the library exits with this.
enum { ESCAPED = 42 };

static tdict_status fail(tdict_task *)
{
    throw std::runtime_error("thrown on purpose");
}

static tdict_status catch_own(tdict_task *task)
{
    try {
        return fail(task);
    } catch (const std::runtime_error &) {
        return TDICT_OK;
    }
}

static void fail_in_worker(tdict_fork_stage stage, void *)
{
    if (stage == TDICT_FORK_IN_WORKER)
        (void)fail(nullptr);
}

static void check_aborted(tdict_status status)
{
    CHECK(status == TDICT_E_WORKER && !std::strstr(tdict_last_error(), "exited"));
}

static void exceptions_end_at_the_library(tdict *rows)
{
    tdict_pool *pool;
    tdict_pool_opts plain{}, opts;
    plain.struct_size = sizeof plain, plain.workers = 1, plain.run = catch_own, plain.grace = 40;

    opts = plain, opts.init = fail;
    check_aborted(tdict_pool_new(&opts, 40, &pool));
    opts = plain, opts.at_fork = fail_in_worker;
    check_aborted(tdict_pool_new(&opts, 40, &pool));

    opts = plain, opts.run = fail;
    require(tdict_pool_new(&opts, 40, &pool));
    check_aborted(tdict_pool_run(pool, 0, 40));
    require(tdict_pool_restart(pool, 0, 40));
    check_aborted(tdict_pool_map(pool, rows, nullptr, nullptr, 40));
    tdict_pool_release(pool);

    tdict_loader *loader;
    tdict *batch;
    tdict_loader_opts loading{};
    loading.struct_size = sizeof loading, loading.transform = fail;
    require(tdict_loader_new(rows, 1, &loading, 40, &loader));
    check_aborted(tdict_loader_next(loader, 40, &batch));
    tdict_loader_release(loader);

    const std::string name = "test-cplusplus-" + std::to_string(getpid());
    opts = plain, opts.workers = 2, opts.attached = 1, opts.name = name.c_str();
    require(tdict_pool_new(&opts, 40, &pool));
    pid_t program = fork();
    if (!program) {
        tdict_serve_opts serving = {sizeof serving, fail, nullptr, nullptr, nullptr};
        _exit(tdict_pool_serve(name.c_str(), 1, &serving, 40));
    }
    CHECK(tdict_pool_run(pool, 0, 40) == TDICT_E_WORKER && tdict_pool_failure(pool)->worker == 1);
    require(tdict_pool_wait(pool, 40));
    int ending;
    CHECK(waitpid(program, &ending, 0) == program && WTERMSIG(ending) == SIGABRT);
    tdict_pool_release(pool);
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
    literals_last_to_the_end_of_their_block(5);
    shapes_and_keys_can_be_kept();
    literals_last_to_the_end_of_their_block(9);
    const rlimit no_core_files = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core_files);
    try {
        exceptions_end_at_the_library(td);
    } catch (...) {
        _exit(ESCAPED);
    }
    tdict_release(td);
    return right && macros_evaluate_each_argument_once() ? EXIT_SUCCESS : EXIT_FAILURE;
}
