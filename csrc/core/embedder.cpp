#include "core/embedder.hpp"

#include <algorithm>
#include <cmath>

#include "core/checks.hpp"
#include "core/library.hpp"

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

llama_context_params translate(const llama_model* weights, const EmbedderParameters& p) {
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
    if (p.flash_attention) {
        native.flash_attn_type =
            *p.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    native.kv_unified = true;
    native.no_perf = true;
    return native;
}

bool all_finite(const std::vector<float>& values) {
    return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace

Embedder::Embedder(std::shared_ptr<Model> model, const EmbedderParameters& parameters)
    : model_(std::move(model)), context_size_(parameters.context_size) {
    require(model_ && model_->has_weights(), "an embedder needs a model with weights");
    llama_model* weights = model_->get();
    if ((llama_model_has_encoder(weights) && llama_model_has_decoder(weights)) ||
        llama_model_is_diffusion(weights)) {
        throw NativeError("encoder-decoder and diffusion models cannot embed");
    }
    llama_context_params native = translate(weights, parameters);
    const bool ranks = native.pooling_type == LLAMA_POOLING_TYPE_RANK;
    width_ = ranks ? static_cast<int>(llama_model_n_cls_out(weights)) : llama_model_n_embd_out(weights);
    require_range("the number of labels", width_, 1, llama_model_n_embd_out(weights));
    native.abort_callback_data = this;
    native.abort_callback = [](void* data) {
        auto& self = *static_cast<Embedder*>(data);
        ++self.pulse_;
        return self.interrupted_.load();
    };

    const ErrorCapture errors;
    context_.reset(llama_init_from_model(weights, native));
    if (!context_) errors.fail("llama.cpp cannot make a context");
    batch_.reset(llama_batch_ext_init(context_.get()));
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
    llama_context* context = context_.get();
    llama_memory_t memory = llama_get_memory(context);
    if (memory) llama_memory_clear(memory, false);

    const ErrorCapture errors(&interrupted_);
    const int code =
        llama_process(context, memory ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE, batch_.get());
    if (code == 2) return std::nullopt;
    if (code != 0) errors.fail("the batch failed with code " + std::to_string(code));

    std::vector<float> results;
    for (int sequence = 0; sequence < std::ssize(texts); ++sequence) {
        const float* values = llama_get_embeddings_seq(context, sequence);
        if (!values) errors.fail("the model gave no pooled result");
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
        model_->require_tokens(tokens);
        total += std::ssize(tokens);
    }
    require_range("the tokens in a batch", total, 1, llama_n_ubatch(context_.get()));

    llama_batch_ext* batch = batch_.get();
    llama_batch_ext_clear(batch);
    for (int sequence = 0; sequence < std::ssize(texts); ++sequence) {
        for (int position = 0; position < std::ssize(texts[sequence]); ++position) {
            const int row = llama_batch_ext_add_token(batch, sequence, texts[sequence][position]);
            if (row < 0 || !llama_batch_ext_set_pos(batch, row, &position) ||
                !llama_batch_ext_set_output_embd(batch, row, true)) {
                throw NativeError("llama.cpp refused a row of the batch");
            }
        }
    }
}

}  // namespace llama_actors
