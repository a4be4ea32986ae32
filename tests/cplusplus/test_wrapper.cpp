// tdict.hpp, against the shared library.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sys/wait.h>
#include <tdict/tdict.hpp>
#include <unistd.h>
#if __cplusplus >= 202002L
#include <span>
#endif

using libtdict::check;
using libtdict::dict;
using libtdict::dtype_of;
using libtdict::key;
using libtdict::make;
using libtdict::pool;
using libtdict::shape;
using libtdict::task;

#define EXPECT(...) expect(__VA_ARGS__, #__VA_ARGS__, __LINE__)
#define THROWS(status, words, ...) throws([&] { (void)(__VA_ARGS__); }, status, words, __LINE__)

struct half {
    uint16_t bits;
};
template <> inline constexpr tdict_dtype libtdict::dtype_of<half> = TDICT_FLOAT16;

static_assert(dtype_of<bool> == TDICT_BOOL && dtype_of<std::complex<float>> == TDICT_COMPLEX64);
static_assert(dtype_of<int8_t> == TDICT_INT8 && dtype_of<uint8_t> == TDICT_UINT8);
static_assert(dtype_of<int16_t> == TDICT_INT16 && dtype_of<uint16_t> == TDICT_UINT16);
static_assert(dtype_of<int32_t> == TDICT_INT32 && dtype_of<uint32_t> == TDICT_UINT32);
static_assert(dtype_of<long long> == TDICT_INT64 && dtype_of<uint64_t> == TDICT_UINT64);
static_assert(dtype_of<double> == TDICT_FLOAT64);
static_assert(dtype_of<std::complex<double>> == TDICT_COMPLEX128);
constexpr auto span_of =
    [](auto &&td) -> decltype(std::forward<decltype(td)>(td).template data<int>("a")) {
    return {};
};
static_assert(std::is_invocable_v<decltype(span_of), dict &> &&
              !std::is_invocable_v<decltype(span_of), dict>);
static_assert(std::is_same_v<decltype(std::declval<const dict &>().data<float>("a")),
                             libtdict::span<const float>>);

namespace
{

constexpr double PATIENCE = 40;

void expect(bool holds, const std::string &what, int line)
{
    if (!holds) {
        std::fprintf(stderr, "line %d: not true: %s\n", line, what.c_str());
        std::exit(EXIT_FAILURE);
    }
}

bool says(const std::string &text, const char *words)
{
    return text.find(words) != std::string::npos;
}

void throws(const std::function<void()> &call, tdict_status status, const char *words, int line)
{
    try {
        call();
    } catch (const libtdict::error &failure) {
        return expect(failure.status() == status && says(failure.what(), words),
                      std::string(tdict_status_name(failure.status())) + ": " + failure.what(),
                      line);
    }
    expect(false, "it throws", line);
}

template <typename T> bool holds(libtdict::span<T> found, std::initializer_list<double> wanted)
{
    return std::equal(found.begin(), found.end(), wanted.begin(), wanted.end());
}

dict shared_rows(int64_t rows)
{
    dict td = dict::empty({rows}).add<float>("x");
    check(tdict_share_memory_(td.get(), nullptr));
    return td;
}

void keys_own_their_strings()
{
    std::vector<key> keys;
    for (size_t length = 0; length < 40; length++) // short strings lie inside their objects
        keys.push_back({"next", std::string(length, 'a') + '\0' + "z"});
    std::vector<key> copies = keys;
    key assigned;
    assigned = keys[3];
    keys.clear();
    dict td = dict::empty({});
    for (const key &name : copies)
        td.add<bool>(name);
    EXPECT(td.keys(TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY) == copies);
    EXPECT(td.keys() == std::vector<key>{"next"});
    EXPECT(td.contains(assigned) && !td.contains({"next", "aaa"}));
    EXPECT(key(TDICT_KEY("a", "b")) == key{"a", "b"} && key("a") != key{"a", "b"});
    EXPECT(key(TDICT_ROOT) == key());
}

void shapes_own_their_lengths()
{
    const shape kept = dict::empty({4, 3}).batch_size();
    EXPECT(kept == shape{4, 3} && kept != shape{4} && kept.size() == 2 && kept[1] == 3);
    EXPECT(shape{0, 0}.size() == 2 && shape{0}.size() == 1 && shape{}.size() == 0);
    EXPECT(shape(std::vector<int64_t>(TDICT_MAX_RANK)).size() == TDICT_MAX_RANK);
    THROWS(TDICT_E_LIMIT, "not 17", shape(std::vector<int64_t>(TDICT_MAX_RANK + 1)));
}

void spans_are_the_leaves()
{
    dict td = dict::empty({2}).add<float>({"next", "obs"}, {3}).add<half>("h").add<int>("no", {0});
    auto obs = td.data<float>({"next", "obs"});
    std::iota(obs.begin(), obs.end(), 0.0F);
    const dict row = make(tdict_index, td.get(), TDICT_AT(1));
    EXPECT(holds(row.data<float>({"next", "obs"}), {3, 4, 5}));
    EXPECT(td.shape_of({"next", "obs"}) == shape{2, 3});
    check(tdict_fill_(td.get(), key("h"), tdict_real(1)));
    EXPECT(td.data<half>("h")[1].bits == 0x3c00);
    EXPECT(td.data<int>("no").empty());
#if __cplusplus >= 202002L
    EXPECT(std::span<const float>(obs).back() == 5);
#endif
}

void spans_refuse_what_is_not_an_array_of_their_type()
{
    dict td = dict::empty({4}).add<float>("x").add<int>("no", {0});
    THROWS(TDICT_E_KEY, "['y']", td.data<float>("y"));
    THROWS(TDICT_E_DTYPE, "float32, not float64", td.data<double>("x"));
    THROWS(TDICT_E_DTYPE, "int32, not float32", td.data<float>("no"));
    dict odd = make(tdict_index, td.get(), TDICT_INDEX(tdict_term_slice(1, TDICT_END, 2)));
    THROWS(TDICT_E_NO_VIEW, "not row-major", odd.data<float>("x"));
    dict none;
    THROWS(TDICT_E_ARG, "NULL", none.data<float>("x"));

    dict shared = shared_rows(2);
    shared.data<float>("x")[1] = 7;
    int fd;
    check(tdict_fd(shared.get(), &fd));
    dict read_only = make(tdict_attach_fd, fd, TDICT_READ_ONLY);
    THROWS(TDICT_E_READ_ONLY, "key ['x']: the leaf is read-only", read_only.data<float>("x"));
    EXPECT(holds(read_only.data<const float>("x"), {0, 7}));
}

void the_last_owner_releases()
{
    float values[2] = {};
    int releases = 0;
    auto count = [](void *counter) { ++*static_cast<int *>(counter); };
    auto tensor = make(tdict_tensor_wrap, TDICT_ARRAY(values, TDICT_FLOAT32, TDICT_SHAPE(2)),
                       +count, &releases);
    dict first = dict::empty({2});
    check(tdict_set(first.get(), key("x"), tensor.get()));
    tensor.reset();
    dict copy = first, assigned, retained = dict::retain(first.get());
    assigned = copy;
    tdict *raw = copy.release();
    EXPECT(!copy && assigned.get() == raw);
    first = assigned = retained = dict();
    EXPECT(releases == 0);
    tdict_release(raw);
    EXPECT(releases == 1);
    EXPECT(says(make(tdict_to_string, shared_rows(2).get()).get(), "float32"));
    THROWS(TDICT_E_NOT_FOUND, "/no/such", make(tdict_open, "/no/such.tdict", nullptr));
}

void workers_run_lambdas_with_state_of_their_own()
{
    dict td = shared_rows(4);
    float total = 0;
    auto run = [&total](task &work) {
        total += static_cast<float>(work->command);
        for (float &x : work.rows_of(0).data<float>("x"))
            x = total;
    };
    auto init = [&total](task &work) { total = 100.0F * static_cast<float>(work->worker); };
    auto exit = [](task &work) { work.rows_of(0).data<float>("x")[0] = -1; };
    {
        pool first(2, {td}, {run, init, exit});
        pool moved = std::move(first);
        moved.run(1);
        moved.run(2);
        EXPECT(holds(td.data<float>("x"), {3, 3, 103, 103}) && total == 0);
        check(tdict_pool_restart(moved.get(), 1, PATIENCE));
        moved.run(4);
        EXPECT(holds(td.data<float>("x"), {7, 7, 104, 104}));
    }
    EXPECT(holds(td.data<float>("x"), {-1, 7, -1, 104}));
}

void fail_as_told(task &work)
{
    dict &rows = work.rows_of(0);
    switch (work->command) {
    case 1:
        throw std::out_of_range("no level 100%s");
    case 2:
        rows.data<float>("missing");
        break;
    case 3:
        throw 3;
    case 4:
        work.rows_of(1);
        break;
    case 5:
        std::raise(SIGKILL);
        break;
    default:
        rows.data<float>("x")[0]++;
    }
}

void exceptions_reach_the_owner()
{
    dict td = shared_rows(1);
    pool workers(1, {td}, {fail_as_told});
    THROWS(TDICT_E_WORKER, "no level 100%s", workers.run(1));
    THROWS(TDICT_E_WORKER, "['missing']", workers.run(2));
    EXPECT(tdict_pool_failure(workers.get())->status == TDICT_E_KEY);
    THROWS(TDICT_E_WORKER, "not a std::exception", workers.run(3));
    THROWS(TDICT_E_WORKER, "has no dict 1", workers.run(4));
    workers.run();
    EXPECT(holds(td.data<float>("x"), {1}));
    THROWS(TDICT_E_WORKER, "signal", workers.run(5));

    auto refuse = [](task &) { throw std::runtime_error("no licence"); };
    THROWS(TDICT_E_WORKER, "no licence", pool(1, {td}, {fail_as_told, refuse}));
    THROWS(TDICT_E_ARG, "run", pool(1, {td}, {}));
}

void a_task_sees_that_it_is_cancelled()
{
    auto spin = [](task &work) {
        while (!work.cancelled())
            usleep(100);
    };
    pool workers(1, {}, {spin});
    THROWS(TDICT_E_TIMEOUT, "", workers.run(0, 0.01));
    check(tdict_pool_cancel(workers.get()));
    workers.wait(PATIENCE);
}

void an_attached_worker_runs_lambdas_too()
{
    const std::string name = "test-wrapper-" + std::to_string(getpid());
    const pid_t program = fork();
    if (!program) {
        pool::serve(name, 1, {fail_as_told}, PATIENCE);
        _exit(0);
    }
    tdict_pool_opts opts = {};
    opts.attached = 1;
    opts.name = name.c_str();
    dict td = shared_rows(2);
    {
        pool workers(2, {td}, {[](task &) {}}, opts);
        THROWS(TDICT_E_WORKER, "no level", workers.run(1, PATIENCE));
        workers.run(0, PATIENCE);
    }
    int ending;
    EXPECT(waitpid(program, &ending, 0) == program && ending == 0);
    EXPECT(holds(td.data<float>("x"), {0, 1}));
}

void other_callbacks_may_throw()
{
    dict in = shared_rows(8), out = shared_rows(8);
    auto add_one = [](task &work) {
        work.rows_of(1).data<float>("x")[0] = work.rows_of(0).data<const float>("x")[0] + 1;
    };
    pool workers(1, {}, {add_one});
    auto map = [&](auto progress, void *context) {
        const tdict_map_opts opts = {sizeof opts, 0, 1, progress, context};
        return tdict_pool_map(workers.get(), in.get(), out.get(), &opts, PATIENCE);
    };
    int64_t reported = 0;
    libtdict::with_callback([&](int64_t done, int64_t) { reported = done; }, map);
    EXPECT(reported == 8 && holds(out.data<float>("x"), {1, 1, 1, 1, 1, 1, 1, 1}));

    auto give_up = [](int64_t, int64_t) { throw libtdict::error(TDICT_E_LIMIT, "enough"); };
    THROWS(TDICT_E_LIMIT, "enough", libtdict::with_callback(give_up, map));
    in = dict();
    THROWS(TDICT_E_ARG, "NULL", libtdict::with_callback(give_up, map));
}

} // namespace

int main()
try {
    keys_own_their_strings();
    shapes_own_their_lengths();
    spans_are_the_leaves();
    spans_refuse_what_is_not_an_array_of_their_type();
    the_last_owner_releases();
    workers_run_lambdas_with_state_of_their_own();
    exceptions_reach_the_owner();
    a_task_sees_that_it_is_cancelled();
    an_attached_worker_runs_lambdas_too();
    other_callbacks_may_throw();
} catch (const std::exception &failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return EXIT_FAILURE;
}
