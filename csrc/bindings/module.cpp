#include <llama.h>

#include <map>

#include "bindings/bindings.hpp"
#include "core/checks.hpp"
#include "core/library.hpp"

using namespace llama_actors;

namespace {

// For each backend, what it was compiled to use.
auto backend_features() {
    initialize_library();
    std::map<std::string, std::map<std::string, std::string>> backends;
    for (size_t i = 0; i < ggml_backend_reg_count(); ++i) {
        const auto backend = ggml_backend_reg_get(i);
        auto& features = backends[ggml_backend_reg_name(backend)];
        const auto list = reinterpret_cast<ggml_backend_get_features_t>(
            ggml_backend_reg_get_proc_address(backend, "ggml_backend_get_features"));
        if (!list) continue;
        for (auto* feature = list(backend); feature->name; ++feature) features[feature->name] = feature->value;
    }
    return backends;
}

// Each device's name, description and bytes of memory.
auto devices() {
    initialize_library();
    std::vector<std::tuple<std::string, std::string, size_t>> found;
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        ggml_backend_dev_props properties;
        ggml_backend_dev_get_props(ggml_backend_dev_get(i), &properties);
        found.emplace_back(properties.name, properties.description, properties.memory_total);
    }
    return found;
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
    module.def("backend_features", backend_features, WithoutGil());
    module.def("devices", devices, WithoutGil());
    module.def("drain_log", [] {
        py::list lines;
        for (const auto& [level, line] : drain_log()) lines.append(py::make_tuple(level, lenient_text(line)));
        return lines;
    });
    bind_model(module);
    bind_context(module);
    bind_embedder(module);
}
