/** @file
 * C++17: owning handles, exceptions in place of statuses, typed spans, and lambdas as callbacks.
 *
 * This wraps the ways in which the C API is used, and not each of its calls. Any call can be made
 * through libtdict::check() or libtdict::make(), and the rules in tdict.h hold here too.
 */
#ifndef TDICT_TDICT_HPP
#define TDICT_TDICT_HPP

#include <algorithm>
#include <array>
#include <complex>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tdict/tdict.h>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

/** The C++ API. `tdict` itself is the name of a type. */
namespace libtdict
{

/** A call failed. `what()` is its tdict_last_error(). */
class error : public std::runtime_error
{
  public:
    error(tdict_status status, const std::string &text) : std::runtime_error(text), status_(status)
    {
    }
    tdict_status status() const noexcept { return status_; }

  private:
    tdict_status status_;
};

/** Throw an error unless @p status is TDICT_OK: `check(tdict_zero_(td.get()))`. */
inline void check(tdict_status status)
{
    if (status)
        throw error(status, tdict_last_error());
}

/** A key that owns its strings: `"obs"`, or `{"next", "obs"}`. It converts to a tdict_key, which is
 *  valid while it lasts. Making one allocates, so keep it out of an inner loop. */
class key
{
  public:
    key() = default; /**< TDICT_ROOT. */
    key(const char *name) : key{std::string_view(name)} {}
    key(const std::string &name) : key{std::string_view(name)} {}
    key(std::initializer_list<std::string_view> parts) : parts_(parts.begin(), parts.end())
    {
        point_at_parts();
    }
    explicit key(std::vector<std::string> parts) : parts_(std::move(parts)) { point_at_parts(); }
    key(tdict_key other)
    {
        for (size_t i = 0; i < other.count; i++)
            parts_.emplace_back(other.lengths ? std::string_view(other.parts[i], other.lengths[i])
                                              : std::string_view(other.parts[i]));
        point_at_parts();
    }
    key(const key &other) : key(other.parts_) {}
    key(key &&) noexcept = default; // the strings stay where they are
    key &operator=(const key &other) { return *this = key(other); }
    key &operator=(key &&) noexcept = default;

    operator tdict_key() const noexcept
    {
        return {starts_.size(), starts_.data(), lengths_.data()};
    }
    const std::vector<std::string> &parts() const noexcept { return parts_; }

    /** As the library's messages show it: `['next']['obs']`. */
    std::string to_string() const
    {
        std::string text;
        for (const std::string &part : parts_)
            text += "['" + part + "']";
        return text;
    }
    friend bool operator==(const key &a, const key &b) { return a.parts_ == b.parts_; }
    friend bool operator!=(const key &a, const key &b) { return !(a == b); }

  private:
    void point_at_parts()
    {
        for (const std::string &part : parts_) {
            starts_.push_back(part.c_str());
            lengths_.push_back(part.size());
        }
    }

    std::vector<std::string> parts_;
    std::vector<const char *> starts_;
    std::vector<size_t> lengths_;
};

/** A shape that owns its lengths: `{4, 3}`, or `{}` for rank 0. It converts to a tdict_shape, which
 *  is valid while it lasts. */
class shape
{
  public:
    shape() = default;
    shape(std::initializer_list<int64_t> dims) : shape(dims.begin(), dims.size()) {}
    shape(const std::vector<int64_t> &dims) : shape(dims.data(), dims.size()) {}
    shape(tdict_shape other) : shape(other.dims, static_cast<size_t>(other.rank)) {}

    operator tdict_shape() const noexcept { return {static_cast<int>(rank_), dims_.data()}; }
    size_t size() const noexcept { return rank_; } /**< The rank. */
    int64_t operator[](size_t dim) const noexcept { return dims_[dim]; }
    const int64_t *begin() const noexcept { return dims_.data(); }
    const int64_t *end() const noexcept { return begin() + rank_; }
    friend bool operator==(const shape &a, const shape &b)
    {
        return std::equal(a.begin(), a.end(), b.begin(), b.end());
    }
    friend bool operator!=(const shape &a, const shape &b) { return !(a == b); }

  private:
    template <typename T> shape(const T *dims, size_t rank) : rank_(rank)
    {
        if (rank > dims_.size())
            throw error(TDICT_E_LIMIT, "a shape has at most " + std::to_string(dims_.size()) +
                                           " dims, not " + std::to_string(rank));
        std::copy_n(dims, rank, dims_.begin());
    }

    std::array<int64_t, TDICT_MAX_RANK> dims_{};
    size_t rank_ = 0;
};

/** The dtype of elements of type T. Specialize it for a type of your own, such as a half. */
template <typename T>
inline constexpr tdict_dtype dtype_of = [] {
    if constexpr (std::is_same_v<T, bool>)
        return TDICT_BOOL;
    else if constexpr (std::is_integral_v<T> && sizeof(T) <= sizeof(int64_t))
        return static_cast<tdict_dtype>((std::is_signed_v<T> ? TDICT_INT8 : TDICT_UINT8) +
                                        (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4));
    else if constexpr (std::is_same_v<T, float>)
        return TDICT_FLOAT32;
    else if constexpr (std::is_same_v<T, double>)
        return TDICT_FLOAT64;
    else if constexpr (std::is_same_v<T, std::complex<float>>)
        return TDICT_COMPLEX64;
    else if constexpr (std::is_same_v<T, std::complex<double>>)
        return TDICT_COMPLEX128;
    else
        static_assert(!std::is_same_v<T, T>, "this type has no dtype; specialize dtype_of for it");
}();

/** The elements of a leaf in row-major order, valid while its dict holds the leaf and does not
 *  move. Like C++20's std::span, to which it converts, it owns nothing. */
template <typename T> class span
{
  public:
    span() = default;
    span(T *data, size_t size) noexcept : data_(data), size_(size) {}

    operator span<const T>() const noexcept { return {data_, size_}; }
    T *data() const noexcept { return data_; }
    size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return !size_; }
    T *begin() const noexcept { return data_; }
    T *end() const noexcept { return data_ + size_; }
    T &operator[](size_t position) const noexcept { return data_[position]; }

  private:
    T *data_ = nullptr;
    size_t size_ = 0;
};

/** Drops any of the library's handles or strings. */
struct releaser {
    void operator()(char *text) const noexcept { tdict_string_free(text); }
    void operator()(tdict *it) const noexcept { tdict_release(it); }
    void operator()(tdict_bag *it) const noexcept { tdict_bag_release(it); }
    void operator()(tdict_board *it) const noexcept { tdict_board_release(it); }
    void operator()(tdict_cache *it) const noexcept { tdict_cache_release(it); }
    void operator()(tdict_env *it) const noexcept { tdict_env_release(it); }
    void operator()(tdict_feed *it) const noexcept { tdict_feed_release(it); }
    void operator()(tdict_ipc_handle *it) const noexcept { tdict_ipc_handle_release(it); }
    void operator()(tdict_key_list *it) const noexcept { tdict_key_list_release(it); }
    void operator()(tdict_ledger *it) const noexcept { tdict_ledger_release(it); }
    void operator()(tdict_list *it) const noexcept { tdict_list_release(it); }
    void operator()(tdict_loader *it) const noexcept { tdict_loader_release(it); }
    void operator()(tdict_lookup *it) const noexcept { tdict_lookup_release(it); }
    void operator()(tdict_optimizer *it) const noexcept { tdict_optimizer_release(it); }
    void operator()(tdict_plan *it) const noexcept { tdict_plan_release(it); }
    void operator()(tdict_pool *it) const noexcept { tdict_pool_release(it); }
    void operator()(tdict_queue *it) const noexcept { tdict_queue_release(it); }
    void operator()(tdict_replay *it) const noexcept { tdict_replay_release(it); }
    void operator()(tdict_sample_plan *it) const noexcept { tdict_sample_plan_release(it); }
    void operator()(tdict_stateful *it) const noexcept { tdict_stateful_release(it); }
    void operator()(tdict_tensor *it) const noexcept { tdict_tensor_release(it); }
    void operator()(tdict_transfer *it) const noexcept { tdict_transfer_release(it); }
};

/** The owner of a handle, such as `handle<tdict_replay>`. */
template <typename T> using handle = std::unique_ptr<T, releaser>;

/** Make a call whose last parameter receives a handle, and own the result, which also converts to a
 *  dict: `dict td = make(tdict_open, path, nullptr)`. */
template <typename... Parameters, typename... Arguments>
[[nodiscard]] auto make(tdict_status (*call)(Parameters...), Arguments &&...arguments)
{
    using last = std::tuple_element_t<sizeof...(Parameters) - 1, std::tuple<Parameters...>>;
    std::remove_pointer_t<last> made = nullptr;
    check(call(std::forward<Arguments>(arguments)..., &made));
    return handle<std::remove_pointer_t<decltype(made)>>(made);
}

/** A reference to a dict. A copy refers to the same dict. */
class dict
{
  public:
    dict() = default; /**< No dict, like a null pointer. */
    dict(handle<tdict> td) noexcept : td_(std::move(td)) {}
    dict(const dict &other) noexcept : td_(tdict_retain(other.td_.get())) {}
    dict(dict &&) noexcept = default;
    dict &operator=(const dict &other) noexcept { return *this = dict(other); }
    dict &operator=(dict &&) noexcept = default;

    /** A new dict with no entries. */
    static dict empty(const shape &batch_size) { return make(tdict_new, batch_size); }
    /** Another reference to a dict that C has lent. */
    static dict retain(tdict *td) noexcept { return handle<tdict>(tdict_retain(td)); }

    /** For the C calls. */
    tdict *get() noexcept { return td_.get(); }
    const tdict *get() const noexcept { return td_.get(); }
    /** Hand the reference over to C. */
    [[nodiscard]] tdict *release() noexcept { return td_.release(); }
    explicit operator bool() const noexcept { return td_ != nullptr; }

    shape batch_size() const { return tdict_batch_size(get()); }
    /** The shape of a leaf, or the batch size of a nested dict. */
    shape shape_of(const key &name) const
    {
        tdict_entry_info info;
        check(tdict_describe(get(), name, &info));
        return tdict_shape{info.rank, info.shape};
    }
    bool contains(const key &name) const noexcept { return tdict_contains(get(), name); }

    /** tdict_keys(). */
    std::vector<key> keys(uint32_t flags = 0) const
    {
        const auto list = make(tdict_keys, get(), flags);
        std::vector<key> all(tdict_key_list_size(list.get()));
        for (size_t i = 0; i < all.size(); i++)
            all[i] = tdict_key_list_at(list.get(), i);
        return all;
    }

    /** tdict_add(): a leaf of zeros. */
    template <typename T> dict &add(const key &name, const shape &features = {})
    {
        check(tdict_add(get(), name, dtype_of<T>, features));
        return *this;
    }

    /** A row-major leaf on the host, whose elements are T. A read-only leaf needs a `const T`, and
     *  a const dict gives one. A temporary dict gives none, as the span might outlive it. */
    template <typename T> span<T> data(const key &name) & { return elements<T>(name); }
    template <typename T> span<const T> data(const key &name) const &
    {
        return elements<const T>(name);
    }
    template <typename T> void data(const key &name) const && = delete;

  private:
    template <typename T> span<T> elements(const key &name) const
    {
        constexpr tdict_dtype dtype = dtype_of<std::remove_const_t<T>>;
        tdict_array leaf;
        check(tdict_peek(get(), name, &leaf));
        size_t size = 1;
        for (int d = 0; d < leaf.rank; d++)
            size *= static_cast<size_t>(leaf.shape[d]);
        if (!size && leaf.dtype == dtype) // it may have no address
            return {};
        void *first = tdict_data(get(), name, dtype);
        if (!first)
            check(leaf.device.type == TDICT_CUDA ? TDICT_E_STATE
                  : leaf.dtype != dtype          ? TDICT_E_DTYPE
                                                 : TDICT_E_NO_VIEW);
        if (!std::is_const_v<T> && leaf.flags & TDICT_NO_WRITE)
            throw error(TDICT_E_READ_ONLY, "key " + name.to_string() +
                                               ": the leaf is read-only; ask for const elements");
        return {static_cast<T *>(first), size};
    }

    handle<tdict> td_;
};

/** What a worker's callback is given. `task->rows` and so on are the fields of tdict_task. */
class task
{
  public:
    explicit task(tdict_task *raw) : dicts_(raw->dict_count), raw_(raw)
    {
        std::transform(raw->dicts, raw->dicts + raw->dict_count, dicts_.begin(), dict::retain);
    }

    const tdict_task *operator->() const noexcept { return raw_; }
    bool cancelled() const noexcept { return tdict_task_cancelled(raw_); }
    /** This task's rows of one of the pool's dicts. In a map, 0 is the input and 1 the output. */
    dict &rows_of(size_t position)
    {
        if (position >= dicts_.size())
            throw error(TDICT_E_INDEX, "the task has no dict " + std::to_string(position));
        return dicts_[position];
    }

  private:
    std::vector<dict> dicts_;
    tdict_task *raw_;
};

/** A worker's callbacks. Each forked worker has its own copy of what they capture, even by
 *  reference. An exception from `run` or `init` fails the task, and its `what()` goes to the pool's
 *  owner. One from `exit` calls std::terminate(). */
struct hooks {
    std::function<void(task &)> run, init = nullptr, exit = nullptr;
};

/** @cond */
namespace detail
{

template <auto hook> tdict_status call_hook(tdict_task *raw) noexcept
{
    try {
        task work(raw);
        (static_cast<hooks *>(raw->context)->*hook)(work);
        return TDICT_OK;
    } catch (const error &failure) {
        const tdict_status failed = tdict_task_fail(raw, "%s", failure.what());
        return failure.status() ? failure.status() : failed;
    } catch (const std::exception &failure) {
        return tdict_task_fail(raw, "%s", failure.what());
    } catch (...) {
        return tdict_task_fail(raw, "the callback threw something that is not a std::exception");
    }
}

template <typename Opts> void set_hooks(Opts &opts, hooks &given)
{
    auto call_exit = [](tdict_task *raw) {
        task work(raw);
        static_cast<hooks *>(raw->context)->exit(work);
    };
    opts.struct_size = sizeof opts;
    opts.run = given.run ? call_hook<&hooks::run> : nullptr;
    opts.init = given.init ? call_hook<&hooks::init> : nullptr;
    opts.exit = given.exit ? +call_exit : nullptr;
    opts.context = &given;
}

template <typename Function> struct guarded {
    Function &function;
    std::exception_ptr thrown;

    template <typename Arguments, size_t... leading>
    static void call(const Arguments &arguments, std::index_sequence<leading...>) noexcept
    {
        auto &self = *static_cast<guarded *>(std::get<sizeof...(leading)>(arguments));
        try {
            if (!self.thrown)
                self.function(std::get<leading>(arguments)...);
        } catch (...) {
            self.thrown = std::current_exception();
        }
    }
};

} // namespace detail
/** @endcond */

/** Worker processes that run C++ callbacks. The calls are those of pool.h. A worker's failure or
 *  death throws an error of TDICT_E_WORKER, and tdict_pool_failure() has the details. */
class pool
{
  public:
    /** @param workers    0 is one for each CPU.
     *  @param dicts      Those that the workers divide among them.
     *  @param callbacks  They last as long as the pool.
     *  @param opts       For the other options, such as `seed`. Its `struct_size` need not be set.
     *  @param timeout    For the workers to start. */
    pool(int workers, std::vector<dict> dicts, hooks callbacks, tdict_pool_opts opts = {},
         double timeout = TDICT_FOREVER)
        : hooks_(std::make_unique<hooks>(std::move(callbacks)))
    {
        std::vector<tdict *> raw(dicts.size());
        std::transform(dicts.begin(), dicts.end(), raw.begin(), [](dict &td) { return td.get(); });
        opts.workers = workers;
        opts.dicts = raw.data();
        opts.dict_count = raw.size();
        detail::set_hooks(opts, *hooks_);
        pool_ = make(tdict_pool_new, &opts, timeout);
    }

    /** For the C calls. */
    tdict_pool *get() const noexcept { return pool_.get(); }

    void run(int64_t command = 0, double timeout = TDICT_FOREVER)
    {
        check(tdict_pool_run(get(), command, timeout));
    }
    void wait(double timeout = TDICT_FOREVER) { check(tdict_pool_wait(get(), timeout)); }

    /** tdict_pool_serve(). */
    static void serve(const std::string &name, int worker, hooks callbacks,
                      double timeout = TDICT_FOREVER)
    {
        tdict_serve_opts opts = {};
        detail::set_hooks(opts, callbacks);
        check(tdict_pool_serve(name.c_str(), worker, &opts, timeout));
    }

  private:
    std::unique_ptr<hooks> hooks_; // the library has its address
    handle<tdict_pool> pool_;
};

/** Use @p function for a C callback that returns nothing and takes its context last, such as
 *  `progress` or `visit`. @p call is given the callback and the context, and returns the status of
 *  the C call. An exception ends the calls of @p function, and is thrown again from here. */
template <typename Function, typename Call> void with_callback(Function &&function, Call &&call)
{
    using guarded = detail::guarded<Function>;
    guarded context{function, nullptr};
    auto callback = [](auto... arguments) {
        guarded::call(std::tuple(arguments...),
                      std::make_index_sequence<sizeof...(arguments) - 1>());
    };
    const tdict_status status = call(callback, static_cast<void *>(&context));
    if (context.thrown)
        std::rethrow_exception(context.thrown);
    check(status);
}

} // namespace libtdict

#endif
