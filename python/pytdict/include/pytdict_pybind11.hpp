/** @file
 * libtdict::dict as a parameter or a result of a pybind11 function.
 *
 * A parameter is borrowed for the call, as by pytdict_borrow(). A `const dict &` promises that the
 * values will only be read. A result becomes a NumPy dict, and an empty handle becomes None.
 */
#ifndef PYTDICT_PYBIND11_HPP
#define PYTDICT_PYBIND11_HPP

#include <pybind11/pybind11.h>
#include <pytdict.h>
#include <tdict/tdict.hpp>

namespace pytdict
{

/** Call this first in PYBIND11_MODULE. It is pytdict_import(), and has the module raise pytdict's
 *  own exceptions for a libtdict::error. */
static inline void init()
{
    if (pytdict_import())
        throw pybind11::error_already_set();
    pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(std::move(thrown));
        } catch (const libtdict::error &failure) {
            pytdict_raise(failure.status(), failure.what());
        }
    });
}

} // namespace pytdict

namespace PYBIND11_NAMESPACE
{
namespace detail
{

template <> class type_caster<libtdict::dict>
{
  public:
    static constexpr auto name = const_name("pytdict.TensorDictBase");

    type_caster() = default;
    type_caster(type_caster &&other) noexcept
        : loan_(std::exchange(other.loan_, {})), td_(std::move(other.td_))
    {
    }
    ~type_caster()
    {
        td_ = {};
        pytdict_end_loan(&loan_);
    }

    bool load(handle source, bool /* convert */)
    {
        pytdict_end_loan(&loan_);
        const int is_dict = pytdict_is_dict(source.ptr());
        if (!is_dict)
            return false; // another overload may take it
        if (is_dict < 0 || pytdict_borrow(source.ptr(), TDICT_NO_WRITE, &loan_))
            throw error_already_set();
        td_ = libtdict::dict::retain(loan_.td);
        return true;
    }

    static handle cast(libtdict::dict td, return_value_policy /* policy */, handle /* parent */)
    {
        return td ? pytdict_adopt(td.release()) : none().release();
    }

    /* Only now is the parameter's type known. The GIL may have been released. */
    template <typename T>
    using cast_op_type =
        conditional_t<std::is_same_v<T, const libtdict::dict &>, T, libtdict::dict &>;
    operator const libtdict::dict &() { return td_; }
    operator libtdict::dict &()
    {
        loan_.flags = 0;
        return td_;
    }

  private:
    pytdict_loan loan_{};
    libtdict::dict td_;
};

} // namespace detail
} // namespace PYBIND11_NAMESPACE

#endif
