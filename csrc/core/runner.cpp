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

void Runner::begin_batch() {
    llama_batch_ext_clear(batch_.get());
    rows_ = 0;
}

int Runner::add(int sequence, int position, Token token, bool output) {
    return place(llama_batch_ext_add_token(batch_.get(), sequence, token), &position, output);
}

int Runner::add(int sequence, const std::array<llama_pos, 4>& position, std::span<const float> embedding,
                bool output) {
    const int row = llama_batch_ext_add_embd(batch_.get(), sequence, {embedding.data(), 1, embedding.size()});
    return place(row, position.data(), output);
}

int Runner::place(int row, const llama_pos* position, bool output) {
    const auto set_output = embeds_ ? llama_batch_ext_set_output_embd : llama_batch_ext_set_output_logits;
    if (row < 0 || !llama_batch_ext_set_pos(batch_.get(), row, position) ||
        !set_output(batch_.get(), row, output))
        throw NativeError("llama.cpp refused a row of the batch");
    return rows_++;
}

void Runner::attach(int row, decltype(llama_batch_ext_set_embd_state) set, std::span<const float> values) {
    if (!set(batch_.get(), row, {values.data(), 1, values.size()}))
        throw NativeError("llama.cpp refused a hidden row");
}

Outcome Runner::run(bool interruptible, llama_process_type type) {
    interruptible_ = interruptible;
    const int threads = share_.threads(most_threads_);
    llama_set_n_threads(get(), threads, threads);
    const ErrorCapture errors(&interrupted_);
    if (!llama_get_memory(get())) type = LLAMA_PROCESS_TYPE_ENCODE;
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
