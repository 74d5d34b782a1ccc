#include "core/projector.hpp"

#include "bindings/bindings.hpp"

namespace llama_actors {

using namespace py::literals;

void bind_projector(py::module_& module) {
    py::class_<Picture>(module, "Picture");
    py::class_<Projector>(module, "Projector", py::release_gil_before_calling_cpp_dtor())
        .def(py::init([](std::shared_ptr<Model> model, const std::string& path, const std::string& device,
                         int threads, bool own_kernels, LoadMonitor& monitor) {
                 return without_gil([&] {
                     return std::make_unique<Projector>(model, path, device, threads, own_kernels, monitor);
                 });
             }),
             "model"_a, "path"_a, py::kw_only(), "device"_a, "threads"_a, "own_kernels"_a, "monitor"_a)
        .def_property_readonly("causal", &Projector::causal)
        .def_property_readonly("pulse", &Projector::pulse)
        .def("lay_out", &Projector::lay_out, "width"_a, "height"_a, WithoutGil())
        .def("prepare", &Projector::prepare, "width"_a, "height"_a, "rgb"_a, WithoutGil())
        .def("encode", &Projector::encode, "picture"_a, "tile"_a, "monitor"_a, WithoutGil());
}

}  // namespace llama_actors
