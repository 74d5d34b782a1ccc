#include "core/embedder.hpp"

#include "bindings/bindings.hpp"

namespace llama_actors {

using namespace py::literals;

void bind_embedder(py::module_& module) {
    py::class_<Embedder>(module, "Embedder", py::release_gil_before_calling_cpp_dtor())
        .def(py::init([](std::shared_ptr<Model> model, std::string pooling, int context_size, int batch_size,
                         int threads, std::optional<bool> flash_attention, bool own_kernels) {
                 const EmbedderParameters parameters{pooling, context_size,    batch_size,
                                                     threads, flash_attention, own_kernels};
                 return without_gil([&] { return std::make_unique<Embedder>(model, parameters); });
             }),
             "model"_a, py::kw_only(), "pooling"_a, "context_size"_a, "batch_size"_a, "threads"_a,
             "flash_attention"_a = py::none(), "own_kernels"_a = false)
        .def_property_readonly("width", &Embedder::width)
        .def_property_readonly("max_texts", &Embedder::max_texts)
        .def_property_readonly("pulse", &Embedder::pulse)
        .def("set_interrupted", &Embedder::set_interrupted, "value"_a)
        .def("set_threads", &Embedder::set_threads, "threads"_a)
        .def(
            "embed",
            [](Embedder& embedder, const std::vector<std::vector<Token>>& texts) -> std::optional<py::bytes> {
                const auto results = without_gil([&] { return embedder.embed(texts); });
                if (!results) return std::nullopt;
                return py::bytes(reinterpret_cast<const char*>(results->data()),
                                 results->size() * sizeof(float));
            },
            "texts"_a);
}

}  // namespace llama_actors
