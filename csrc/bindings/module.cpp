#include <llama.h>

#include "bindings/bindings.hpp"
#include "core/checks.hpp"
#include "core/library.hpp"

using namespace llama_actors;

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
    module.def(
        "supports_gpu",
        [] {
            initialize_library();
            for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
                const auto type = ggml_backend_dev_type(ggml_backend_dev_get(i));
                if (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU)
                    return true;
            }
            return false;
        },
        WithoutGil());
    module.def("drain_log", [] {
        py::list lines;
        for (const auto& [level, line] : drain_log()) lines.append(py::make_tuple(level, lenient_text(line)));
        return lines;
    });
    bind_model(module);
    bind_context(module);
    bind_embedder(module);
}
