// An extension module in C++.
#include <pytdict_pybind11.hpp>

namespace py = pybind11;
using libtdict::dict;

PYBIND11_MODULE(in_pybind11, module)
{
    pytdict::init();
    module.def(
        "scale",
        [](dict &td, float factor) {
            for (float &x : td.data<float>("x"))
                x *= factor;
        },
        py::call_guard<py::gil_scoped_release>());
    module.def("last", [](const dict &td) { return td.data<float>("x").end()[-1]; });
    module.def("add_key", [](dict td) { td.add<bool>("new"); });
    module.def("zeros", [](int64_t rows) { return dict::empty({rows}).add<float>("x"); });
    module.def("keep", [](const dict &td) { return td; });
    module.def("nothing", [] { return dict(); });
    module.def("kind", [](const dict &) { return "dict"; });
    module.def("kind", [](int) { return "int"; });
}
