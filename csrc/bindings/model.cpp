#include "core/model.hpp"

#include "bindings/bindings.hpp"

namespace llama_actors {

using namespace py::literals;

namespace {

// A property that one of llama.cpp's getters reads from the model.
template <typename Value>
auto fact(Value (*getter)(const llama_model*)) {
    return [getter](const Model& model) { return getter(model.get()); };
}

template <typename Value>
auto fact(Value (*getter)(const llama_vocab*)) {
    return [getter](const Model& model) { return getter(model.vocabulary()); };
}

py::dict as_dict(const std::map<std::string, std::string>& values) {
    py::dict dict;
    for (const auto& [key, value] : values) dict[lenient_text(key)] = lenient_text(value);
    return dict;
}

}  // namespace

void bind_model(py::module_& module) {
    module.def(
        "tensor_sizes",
        [](const std::string& path) {
            py::dict sizes;
            for (const auto& [name, size] : without_gil([&] { return tensor_sizes(path); }))
                sizes[lenient_text(name)] = size;
            return sizes;
        },
        "path"_a);

    module.def(
        "header_values",
        [](const std::string& path) { return as_dict(without_gil([&] { return header_values(path); })); },
        "path"_a);

    py::class_<LoadMonitor>(module, "LoadMonitor")
        .def(py::init())
        .def_property_readonly("fraction", [](const LoadMonitor& monitor) { return monitor.fraction.load(); })
        .def_property_readonly("cancelled",
                               [](const LoadMonitor& monitor) { return monitor.cancelled.load(); })
        .def("cancel", [](LoadMonitor& monitor) { monitor.cancelled = true; });

    const ModelParameters defaults;
    py::class_<Model, std::shared_ptr<Model>>(module, "Model", py::release_gil_before_calling_cpp_dtor())
        .def(py::init([](const std::string& path, bool vocabulary_only, bool dry_run, bool load_mtp,
                         int gpu_layers, std::string split_mode, std::vector<float> tensor_split,
                         std::vector<std::string> devices, std::string cpu_tensors, LoadMonitor* monitor) {
                 const ModelParameters parameters{vocabulary_only, dry_run,      load_mtp, gpu_layers,
                                                  split_mode,      tensor_split, devices,  cpu_tensors};
                 return without_gil([&] { return std::make_shared<Model>(path, parameters, monitor); });
             }),
             "path"_a, py::kw_only(), "vocabulary_only"_a = defaults.vocabulary_only,
             "dry_run"_a = defaults.dry_run, "load_mtp"_a = defaults.load_mtp,
             "gpu_layers"_a = defaults.gpu_layers, "split_mode"_a = defaults.split_mode,
             "tensor_split"_a = defaults.tensor_split, "devices"_a = defaults.devices,
             "cpu_tensors"_a = defaults.cpu_tensors, "monitor"_a = nullptr)
        .def_property_readonly("vocabulary_size", &Model::vocabulary_size)
        .def_property_readonly("parameters", fact(llama_model_n_params))
        .def_property_readonly("size_bytes", fact(llama_model_size))
        .def_property_readonly("layers", fact(llama_model_n_layer))
        .def_property_readonly("head_layers", fact(llama_model_n_layer_nextn))
        .def_property_readonly("target_layers",
                               [](const Model& model) {
                                   return std::vector(model.target_layers().begin(),
                                                      model.target_layers().end());
                               })
        .def_property_readonly("recurrent", &Model::recurrent)
        .def_property_readonly("diffuses", fact(llama_model_is_diffusion))
        .def_property_readonly("has_encoder", fact(llama_model_has_encoder))
        .def_property_readonly("has_decoder", fact(llama_model_has_decoder))
        .def_property_readonly("trained_context", fact(llama_model_n_ctx_train))
        .def_property_readonly("sliding_window", fact(llama_model_n_swa))
        .def_property_readonly("bos", fact(llama_vocab_bos))
        .def_property_readonly("eos", fact(llama_vocab_eos))
        .def_property_readonly("separator", fact(llama_vocab_sep))
        .def_property_readonly("fim_prefix", fact(llama_vocab_fim_pre))
        .def_property_readonly("fim_suffix", fact(llama_vocab_fim_suf))
        .def_property_readonly("fim_middle", fact(llama_vocab_fim_mid))
        .def_property_readonly("fim_repository", fact(llama_vocab_fim_rep))
        .def_property_readonly("fim_file", fact(llama_vocab_fim_sep))
        .def_property_readonly("adds_bos", fact(llama_vocab_get_add_bos))
        .def_property_readonly("adds_eos", fact(llama_vocab_get_add_eos))
        .def_property_readonly("adds_separator", fact(llama_vocab_get_add_sep))
        .def("metadata",
             [](const Model& model) { return as_dict(without_gil([&] { return model.metadata(); })); })
        .def(
            "control_tokens",
            [](const Model& model) {
                return model.tokens_with(LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN);
            },
            WithoutGil())
        .def(
            "user_defined_tokens",
            [](const Model& model) { return model.tokens_with(LLAMA_TOKEN_ATTR_USER_DEFINED); }, WithoutGil())
        .def("end_tokens", &Model::end_tokens, WithoutGil())
        .def(
            "tokenize",
            [](const Model& model, const py::str& text, bool special) {
                const std::string bytes = text;  // Only valid UTF-8 gets this far.
                return without_gil([&] { return model.tokenize(bytes, special); });
            },
            "text"_a, "special"_a)
        .def(
            "detokenize",
            [](const Model& model, const std::vector<Token>& tokens, bool special) {
                return lenient_text(without_gil([&] { return model.detokenize(tokens, special); }));
            },
            "tokens"_a, "special"_a)
        .def(
            "piece",
            [](const Model& model, Token token, bool special) {
                return py::bytes(model.piece(token, special));
            },
            "token"_a, "special"_a);
}

}  // namespace llama_actors
