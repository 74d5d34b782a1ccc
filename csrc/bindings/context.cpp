#include "core/context.hpp"

#include "bindings/bindings.hpp"
#include "core/library.hpp"

namespace llama_actors {

using namespace py::literals;

namespace {

// Keeps a Python buffer alive, and in place, while its bytes are read without the GIL.
class Borrowed {
public:
    explicit Borrowed(const py::buffer& buffer) : info_(buffer.request()) {
        require(info_.ndim == 1 && info_.itemsize == 1 && info_.strides[0] == 1,
                "state must be contiguous bytes");
    }
    std::string_view bytes() const {
        return {static_cast<const char*>(info_.ptr), static_cast<size_t>(info_.size)};
    }

private:
    py::buffer_info info_;
};

template <typename Save>
py::memoryview saved(Save save) {
    return py::memoryview(py::cast(without_gil(save)));
}

void bind_parameters(py::module_& module) {
    using C = ContextParameters;
    py::class_<C>(module, "ContextParameters")
        .def(py::init())
        .def_readwrite("cache_size", &C::cache_size)
        .def_readwrite("batch_size", &C::batch_size)
        .def_readwrite("sequences", &C::sequences)
        .def_readwrite("idle_sequences", &C::idle_sequences)
        .def_readwrite("draft_tokens", &C::draft_tokens)
        .def_readwrite("threads", &C::threads)
        .def_readwrite("key_type", &C::key_type)
        .def_readwrite("value_type", &C::value_type)
        .def_readwrite("flash_attention", &C::flash_attention)
        .def_readwrite("own_kernels", &C::own_kernels)
        .def_readwrite("rope_scaling", &C::rope_scaling)
        .def_readwrite("rope_factor", &C::rope_factor)
        .def_readwrite("rope_base", &C::rope_base)
        .def_readwrite("rope_original_context", &C::rope_original_context)
        .def_readwrite("adapters", &C::adapters)
        .def_readwrite("rewinds", &C::rewinds)
        .def_readwrite("batches", &C::batches);

    const SamplerParameters defaults;
    py::class_<SamplerParameters>(module, "SamplerParameters")
        .def(py::init<float, int, float, float, float, float, float, int, uint64_t,
                      decltype(defaults.logit_bias), std::optional<int>>(),
             py::kw_only(), "temperature"_a = defaults.temperature, "top_k"_a = defaults.top_k,
             "top_p"_a = defaults.top_p, "min_p"_a = defaults.min_p,
             "repeat_penalty"_a = defaults.repeat_penalty, "presence_penalty"_a = defaults.presence_penalty,
             "frequency_penalty"_a = defaults.frequency_penalty, "penalty_window"_a = defaults.penalty_window,
             "seed"_a = defaults.seed, "logit_bias"_a = defaults.logit_bias,
             "logprobs"_a = defaults.logprobs);
}

const char* name_of(Outcome outcome) {
    return outcome == Outcome::done ? "done" : outcome == Outcome::full ? "full" : "interrupted";
}

py::tuple run(Context& context, std::vector<std::tuple<int, std::vector<Token>, int>> items,
              std::map<int, std::vector<std::string>> masks) {
    std::vector<Entry> entries;
    for (auto& [sequence, tokens, samples] : items)
        entries.push_back({sequence, std::move(tokens), samples, std::move(masks[sequence])});
    const auto [outcome, results] = without_gil([&] { return context.run(entries); });
    py::list lists;
    for (const std::vector<Sample>& samples : results) {
        py::list list;
        for (const Sample& sample : samples)
            list.append(py::make_tuple(sample.token, sample.logprob, sample.alternatives));
        lists.append(list);
    }
    return py::make_tuple(name_of(outcome), lists);
}

}  // namespace

void bind_context(py::module_& module) {
    bind_parameters(module);
    module.def("release_compute_threads", release_compute_threads, WithoutGil());
    module.def(
        "kernel_set",
        [] {
            initialize_library();
            return checked_kernels().name;
        },
        WithoutGil());

    py::class_<State>(module, "_State", py::buffer_protocol()).def_buffer([](const State& state) {
        return py::buffer_info(reinterpret_cast<const uint8_t*>(state.bytes().data()),
                               std::ssize(state.bytes()));
    });

    py::class_<Tile>(module, "Tile").def_readonly("causal", &Tile::causal);

    py::class_<Context>(module, "Context", py::release_gil_before_calling_cpp_dtor())
        .def(py::init([](std::shared_ptr<Model> model, ContextParameters parameters,
                         std::shared_ptr<Model> drafter) {
                 return without_gil([&] { return std::make_unique<Context>(model, parameters, drafter); });
             }),
             "model"_a, "parameters"_a, "drafter"_a = nullptr)
        .def_property_readonly("drafter", &Context::drafter)
        .def_property_readonly("max_drafts", &Context::max_drafts)
        .def_property_readonly("fingerprint", &Context::fingerprint)
        .def_property_readonly("opening_log",
                               [](const Context& context) {
                                   py::list lines;
                                   for (auto& line : context.opening_log()) lines.append(lenient_text(line));
                                   return lines;
                               })
        .def_property_readonly("own_nodes",
                               [](const Context& context) {
                                   const auto [attention, linear] = context.own_nodes();
                                   return std::pair(attention, linear);
                               })
        .def_property_readonly("threads", &Context::threads)
        .def_property_readonly("pulse", &Context::pulse)
        .def("set_interrupted", &Context::set_interrupted, "value"_a)
        .def("start_sampling", &Context::start_sampling, "sequence"_a, "parameters"_a, "history"_a,
             "produced"_a)
        .def(
            "draft",
            [](Context& context, const std::vector<std::tuple<int, Token, int>>& items) {
                std::vector<DraftRequest> requests;
                for (const auto& [sequence, pending, count] : items)
                    requests.push_back({sequence, pending, count});
                return context.draft(requests);
            },
            "requests"_a, WithoutGil())
        .def("run", run, "entries"_a, "masks"_a = py::dict())
        .def(
            "run_tile",
            [](Context& context, int sequence, const Tile& tile, int count) {
                return name_of(context.run_tile(sequence, tile, count));
            },
            "sequence"_a, "tile"_a, "count"_a, WithoutGil())
        .def("commit", &Context::commit, "dropped"_a, WithoutGil())
        .def(
            "rewind",
            [](Context& context, int sequence, int length, const std::optional<py::buffer>& checkpoint) {
                const std::optional<Borrowed> borrowed(checkpoint);
                without_gil([&] {
                    context.rewind(sequence, length,
                                   borrowed ? std::optional(borrowed->bytes()) : std::nullopt);
                });
            },
            "sequence"_a, "length"_a, "checkpoint"_a = py::none())
        .def("copy", &Context::copy, "source"_a, "target"_a, WithoutGil())
        .def(
            "save",
            [](Context& context, int sequence, int start, std::optional<int> end) {
                return saved([&] { return context.save(sequence, start, end); });
            },
            "sequence"_a, "start"_a = 0, "end"_a = py::none())
        .def(
            "checkpoint",
            [](Context& context, int sequence) {
                return saved([&] { return context.checkpoint(sequence); });
            },
            "sequence"_a)
        .def(
            "restore",
            [](Context& context, int sequence, const py::buffer& state, int keep) {
                const Borrowed borrowed(state);
                without_gil([&] { context.restore(sequence, borrowed.bytes(), keep); });
            },
            "sequence"_a, "state"_a, "keep"_a = 0);
}

}  // namespace llama_actors
