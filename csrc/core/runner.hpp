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
    // Returns the row. `hidden` is the state that an MTP head reads beside the token.
    int add(int sequence, int position, Token token, bool output, std::span<const float> hidden = {});
    void add(int sequence, const std::array<llama_pos, 4>& position, std::span<const float> embedding);
    Outcome run(bool interruptible = true);

private:
    std::atomic<bool> interrupted_{false};
    std::atomic<uint64_t> pulse_{0};
    bool interruptible_ = true;
    bool embeds_;
    int most_threads_;
    CoreShare share_;
    std::optional<OwnKernels> kernels_;
    std::shared_ptr<Model> model_;
    std::unique_ptr<llama_context, decltype(&llama_free)> context_{nullptr, llama_free};
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch_{nullptr, llama_batch_ext_free};
};

// Without a choice, llama.cpp uses it wherever the device can.
llama_flash_attn_type flash_attention_type(std::optional<bool> chosen);

}  // namespace llama_actors
