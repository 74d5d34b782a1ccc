#include "core/embedder.hpp"

#include <algorithm>
#include <cmath>

#include "core/checks.hpp"

namespace llama_actors {
namespace {

constexpr int max_tokens = 1 << 15;

enum llama_pooling_type pooling_type(const std::string& name) {
    if (name == "mean") return LLAMA_POOLING_TYPE_MEAN;
    if (name == "cls") return LLAMA_POOLING_TYPE_CLS;
    if (name == "last") return LLAMA_POOLING_TYPE_LAST;
    if (name == "rank") return LLAMA_POOLING_TYPE_RANK;
    throw std::invalid_argument("pooling must be mean, cls, last or rank, not " + name);
}

llama_context_params translate(const Model* model, const EmbedderParameters& p) {
    require(model && model->has_weights(), "an embedder needs a model with weights");
    const llama_model* weights = model->get();
    if ((llama_model_has_encoder(weights) && llama_model_has_decoder(weights)) ||
        llama_model_is_diffusion(weights)) {
        throw NativeError("encoder-decoder and diffusion models cannot embed");
    }
    if (p.pooling == "rank") {
        require_range("the number of labels", llama_model_n_cls_out(weights), 1,
                      llama_model_n_embd_out(weights));
    }
    // BERT looks positions up in a table, which ends where its training did.
    require_range("context_size", p.context_size, 1, std::min(llama_model_n_ctx_train(weights), max_tokens));
    require_range("batch_size", p.batch_size, 1, max_tokens);
    require_range("threads", p.threads, 1, GGML_MAX_N_THREADS);

    // Recurrent models take one text at a time anyway, and allocate a state for each sequence up front.
    const bool recurrent = llama_model_is_recurrent(weights) || llama_model_is_hybrid(weights);
    const int sequences = recurrent ? 1 : static_cast<int>(llama_max_parallel_sequences());
    // Pooling sees one micro-batch, so that must hold everything. Its size must divide by the sequences.
    const int tokens = (std::max(p.context_size, p.batch_size) + sequences - 1) / sequences * sequences;

    llama_context_params native = llama_context_default_params();
    native.n_ctx = native.n_batch = native.n_ubatch = native.n_outputs_max = tokens;
    native.n_seq_max = sequences;
    native.n_threads = native.n_threads_batch = p.threads;
    native.embeddings = true;
    native.pooling_type = pooling_type(p.pooling);
    native.flash_attn_type = flash_attention_type(p.flash_attention);
    native.kv_unified = true;
    return native;
}

bool all_finite(const std::vector<float>& values) {
    return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace

Embedder::Embedder(std::shared_ptr<Model> model, const EmbedderParameters& parameters)
    : runner_(model, translate(model.get(), parameters), parameters.own_kernels),
      context_size_(parameters.context_size),
      width_(parameters.pooling == "rank" ? static_cast<int>(llama_model_n_cls_out(model->get()))
                                          : llama_model_n_embd_out(model->get())) {}

void Embedder::set_threads(int threads) {
    const Exclusive exclusive(entered_);
    require_range("threads", threads, 1, GGML_MAX_N_THREADS);
    runner_.set_most_threads(threads);
}

std::optional<std::vector<float>> Embedder::embed(const std::vector<std::vector<Token>>& texts) {
    const Exclusive exclusive(entered_);
    auto together = run(texts);
    if (!together || texts.size() == 1 || all_finite(*together)) return together;

    // Masks and pooling multiply the other texts by zero, which does not stop a NaN.
    std::vector<float> results;
    for (const std::vector<Token>& tokens : texts) {
        const auto alone = run({&tokens, 1});
        if (!alone) return std::nullopt;
        results.insert(results.end(), alone->begin(), alone->end());
    }
    return results;
}

std::optional<std::vector<float>> Embedder::run(std::span<const std::vector<Token>> texts) {
    fill_batch(texts);
    llama_context* context = runner_.get();
    llama_memory_t memory = llama_get_memory(context);
    if (memory) llama_memory_clear(memory, false);

    const Outcome outcome = runner_.run();
    if (outcome == Outcome::interrupted) return std::nullopt;
    if (outcome == Outcome::full) throw NativeError("the batch does not fit the context");

    std::vector<float> results;
    for (int sequence = 0; sequence < std::ssize(texts); ++sequence) {
        const float* values = llama_get_embeddings_seq(context, sequence);
        if (!values) throw NativeError("the model gave no pooled result");
        results.insert(results.end(), values, values + width_);
    }
    if (memory && !all_finite(results)) llama_memory_clear(memory, true);  // Freed cells keep their values.
    return results;
}

void Embedder::fill_batch(std::span<const std::vector<Token>> texts) {
    require_range("the number of texts", std::ssize(texts), 1, max_texts());
    int64_t total = 0;
    for (const std::vector<Token>& tokens : texts) {
        require_range("the tokens in a text", std::ssize(tokens), 1, context_size_);
        runner_.model().require_tokens(tokens);
        total += std::ssize(tokens);
    }
    require_range("the tokens in a batch", total, 1, llama_n_ubatch(runner_.get()));

    runner_.begin_batch();
    for (int sequence = 0; sequence < std::ssize(texts); ++sequence) {
        for (int position = 0; position < std::ssize(texts[sequence]); ++position) {
            runner_.add(sequence, position, texts[sequence][position], true);
        }
    }
}

}  // namespace llama_actors
