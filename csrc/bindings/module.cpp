#include <llama.h>

#include "bindings/bindings.hpp"
#include "core/checks.hpp"
#include "core/devices.hpp"
#include "core/library.hpp"

using namespace llama_actors;
using namespace py::literals;

namespace {

void bind_devices(py::module_& module) {
    py::class_<Device>(module, "Device")
        .def_readonly("name", &Device::name)
        .def_property_readonly("description",
                               [](const Device& device) { return lenient_text(device.description); })
        .def_readonly("kind", &Device::kind)
        .def_readonly("backend", &Device::backend)
        .def_readonly("address", &Device::address)
        .def_readonly("free_bytes", &Device::free_bytes)
        .def_readonly("total_bytes", &Device::total_bytes);
    module.def("devices", devices, WithoutGil());
    module.def("supports_gpu", supports_gpu, WithoutGil());
    module.def("backend_features", backend_features, WithoutGil());
    module.def("rpc_version", rpc_version, WithoutGil());
    module.def("add_rpc_server", add_rpc_server, "endpoint"_a, WithoutGil());
    module.def("serve_rpc", serve_rpc, "endpoint"_a, "devices"_a, "threads"_a, WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    static const py::handle native_error = py::exception<NativeError>(module, "NativeError").release();
    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const NativeError& error) {
            py::set_error(native_error, lenient_text(error.what()));
        }
    });

    module.def("version", llama_version);
    module.def("drain_log", [] {
        py::list lines;
        for (const auto& [level, line] : drain_log()) lines.append(py::make_tuple(level, lenient_text(line)));
        return lines;
    });
    bind_devices(module);
    bind_model(module);
    bind_context(module);
    bind_embedder(module);
#ifdef LLAMA_ACTORS_MTMD
    bind_projector(module);
#endif
}
