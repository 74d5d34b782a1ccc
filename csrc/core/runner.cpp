#include "core/runner.hpp"

#include "core/checks.hpp"
#include "core/library.hpp"

namespace llama_actors {

Runner::Runner(std::shared_ptr<Model> model, llama_context_params parameters, bool own_kernels)
    : embeds_(parameters.embeddings), most_threads_(parameters.n_threads), model_(std::move(model)) {
    parameters.no_perf = true;
    parameters.abort_callback_data = this;
    parameters.abort_callback = [](void* data) {
        auto& self = *static_cast<Runner*>(data);
        self.pulse_.fetch_add(1, std::memory_order_relaxed);
        return self.interruptible_ && self.interrupted_.load();
    };
    if (own_kernels) {
        parameters.cb_eval = OwnKernels::visit;
        parameters.cb_eval_user_data = &kernels_.emplace(checked_kernels(), parameters.n_threads);
    }
    const ErrorCapture errors;
    context_.reset(llama_init_from_model(model_->get(), parameters));
    if (!context_) errors.fail("llama.cpp cannot make a context");
    batch_.reset(llama_batch_ext_init(get()));
}

void Runner::begin_batch() { llama_batch_ext_clear(batch_.get()); }

int Runner::add(int sequence, int position, Token token, bool output, std::span<const float> hidden) {
    llama_batch_ext* batch = batch_.get();
    const auto set_output = embeds_ ? llama_batch_ext_set_output_embd : llama_batch_ext_set_output_logits;
    const int row = llama_batch_ext_add_token(batch, sequence, token);
    const bool added =
        row >= 0 && llama_batch_ext_set_pos(batch, row, &position) && set_output(batch, row, output) &&
        (hidden.empty() || llama_batch_ext_set_embd_state(batch, row, {hidden.data(), 1, hidden.size()}));
    if (!added) throw NativeError("llama.cpp refused a row of the batch");
    return row;
}

void Runner::add(int sequence, const std::array<llama_pos, 4>& position, std::span<const float> embedding) {
    const int row = llama_batch_ext_add_embd(batch_.get(), sequence, {embedding.data(), 1, embedding.size()});
    if (row < 0 || !llama_batch_ext_set_pos(batch_.get(), row, position.data()))
        throw NativeError("llama.cpp refused a row of the image");
}

Outcome Runner::run(bool interruptible) {
    interruptible_ = interruptible;
    const int threads = share_.threads(most_threads_);
    llama_set_n_threads(get(), threads, threads);
    const ErrorCapture errors(&interrupted_);
    const auto type = llama_get_memory(get()) ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE;
    switch (const int code = llama_process(get(), type, batch_.get())) {
        case 0:
            llama_synchronize(get());  // So that a GPU's time is counted in the step that spent it.
            return Outcome::done;
        case 1:
            return Outcome::full;
        case 2:
            return Outcome::interrupted;
        default:
            errors.fail("the batch failed with code " + std::to_string(code));
    }
}

llama_flash_attn_type flash_attention_type(std::optional<bool> chosen) {
    if (!chosen) return LLAMA_FLASH_ATTN_TYPE_AUTO;
    return *chosen ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
}

}  // namespace llama_actors
