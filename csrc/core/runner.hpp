// A llama_context with its batch: what decoding and embedding have in common. It trusts its arguments.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "core/core_share.hpp"
#include "core/model.hpp"
#include "core/own_kernels.hpp"

namespace llama_actors {

enum class Outcome { done, full, interrupted };

class Runner {
public:
    Runner(std::shared_ptr<Model> model, llama_context_params parameters, bool own_kernels);

    llama_context* get() const { return context_.get(); }
    const Model& model() const { return *model_; }
    NodeCounts own_nodes() const { return kernels_ ? kernels_->counts() : NodeCounts{}; }

    // Any thread may make these two calls. The pulse rises with each node that the CPU computes.
    void set_interrupted(bool value) { interrupted_ = value; }
    uint64_t pulse() const { return pulse_; }

    void set_most_threads(int threads) { most_threads_ = threads; }
    void begin_batch();
    int rows() const { return rows_; }
    int spare_rows() const { return static_cast<int>(llama_n_batch(get())) - rows_; }
    // Both return the row.
    int add(int sequence, int position, Token token, bool output);
    int add(int sequence, const std::array<llama_pos, 4>& position, std::span<const float> embedding,
            bool output = false);
    // Gives a token's row the values that a head reads beside it, by one of llama.cpp's setters.
    void attach(int row, decltype(llama_batch_ext_set_embd_state) set, std::span<const float> values);
    // A model that has no memory is always run as an encoder.
    Outcome run(bool interruptible = true, llama_process_type type = LLAMA_PROCESS_TYPE_DECODE);

private:
    int place(int row, const llama_pos* position, bool output);

    std::atomic<bool> interrupted_{false};
    std::atomic<uint64_t> pulse_{0};
    bool interruptible_ = true;
    bool embeds_;
    int most_threads_;
    int rows_ = 0;
    CoreShare share_;
    std::optional<OwnKernels> kernels_;
    std::shared_ptr<Model> model_;
    std::unique_ptr<llama_context, decltype(&llama_free)> context_{nullptr, llama_free};
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch_{nullptr, llama_batch_ext_free};
};

// Without a choice, llama.cpp uses it wherever the device can.
llama_flash_attn_type flash_attention_type(std::optional<bool> chosen);

}  // namespace llama_actors
