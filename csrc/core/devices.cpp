#include "core/devices.hpp"

#include <ggml-rpc.h>

#include "core/checks.hpp"
#include "core/library.hpp"

namespace llama_actors {
namespace {

ggml_backend_reg_t rpc_backend() {
    initialize_library();
    return ggml_backend_reg_by_name("RPC");
}

// Looked up and never linked, because a build may load the backend at run time, or lack it.
template <typename Function>
Function* rpc_function(const char* name) {
    const auto backend = rpc_backend();
    void* function = backend ? ggml_backend_reg_get_proc_address(backend, name) : nullptr;
    if (!function) throw NativeError(std::string("this build of llama.cpp has no ") + name);
    return reinterpret_cast<Function*>(function);
}

const char* kind_of(ggml_backend_dev_t device) {
    if (ggml_backend_dev_backend_reg(device) == rpc_backend()) return "remote";
    switch (ggml_backend_dev_type(device)) {
        case GGML_BACKEND_DEVICE_TYPE_CPU:
            return "cpu";
        case GGML_BACKEND_DEVICE_TYPE_GPU:
            return "gpu";
        case GGML_BACKEND_DEVICE_TYPE_IGPU:
            return "integrated";
        default:
            return "accelerator";
    }
}

}  // namespace

std::vector<Device> devices() {
    initialize_library();
    std::vector<Device> found;
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        const auto device = ggml_backend_dev_get(i);
        ggml_backend_dev_props properties;
        ggml_backend_dev_get_props(device, &properties);
        found.push_back({.name = properties.name,
                         .description = properties.description,
                         .kind = kind_of(device),
                         .backend = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)),
                         .address = properties.device_id ? properties.device_id : "",
                         .free_bytes = properties.memory_free,
                         .total_bytes = properties.memory_total});
    }
    return found;
}

bool supports_gpu() {
    initialize_library();
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
           ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
}

std::vector<ggml_backend_dev_t> devices_named(const std::vector<std::string>& names) {
    initialize_library();
    std::vector<ggml_backend_dev_t> found;
    for (const std::string& name : names) {
        found.push_back(ggml_backend_dev_by_name(name.c_str()));
        if (!found.back()) throw std::invalid_argument("no device is called " + name);
    }
    return found;
}

std::map<std::string, std::map<std::string, std::string>> backend_features() {
    initialize_library();
    std::map<std::string, std::map<std::string, std::string>> backends;
    for (size_t i = 0; i < ggml_backend_reg_count(); ++i) {
        const auto backend = ggml_backend_reg_get(i);
        auto& features = backends[ggml_backend_reg_name(backend)];
        const auto list = reinterpret_cast<ggml_backend_get_features_t>(
            ggml_backend_reg_get_proc_address(backend, "ggml_backend_get_features"));
        if (!list) continue;
        for (auto* feature = list(backend); feature->name; ++feature)
            features[feature->name] = feature->value;
    }
    return backends;
}

std::optional<std::array<int, 3>> rpc_version() {
    if (!rpc_backend()) return std::nullopt;
    return std::array{RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION, RPC_PROTO_PATCH_VERSION};
}

void add_rpc_server(const std::string& endpoint) {
    const auto add = rpc_function<decltype(ggml_backend_rpc_add_server)>("ggml_backend_rpc_add_server");
    const ErrorCapture errors;
    const ggml_backend_reg_t server = add(endpoint.c_str());
    // llama.cpp hangs up whenever nothing uses the connection, and another client could then take the
    // server in the middle of a load. This backend is never freed, so that it cannot.
    if (!server || !ggml_backend_dev_init(ggml_backend_reg_dev_get(server, 0), nullptr))
        errors.fail("llama.cpp cannot connect to it");
    ggml_backend_register(server);
}

void serve_rpc(const std::string& endpoint, const std::vector<std::string>& names, int threads) {
    const auto serve = rpc_function<decltype(ggml_backend_rpc_start_server)>("ggml_backend_rpc_start_server");
    require_range("threads", threads, 1, GGML_MAX_N_THREADS);
    std::vector<ggml_backend_dev_t> served = devices_named(names);
    serve(endpoint.c_str(), nullptr, threads, served.size(), served.data());
    throw NativeError("llama.cpp stopped serving");
}

}  // namespace llama_actors
