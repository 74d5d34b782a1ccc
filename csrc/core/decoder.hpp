// One llama_context with its batch: the calls that the target model and its MTP head have in common.
// It trusts its arguments, which Context has checked.
#pragma once

#include "core/model.hpp"
#include "core/state.hpp"

namespace llama_actors {

enum class Outcome { done, full, interrupted };

// Sliding-window and recurrent memory cannot be cut back far, so it is also saved by itself.
enum class Extent { whole, partial };

class Decoder {
public:
    Decoder(std::shared_ptr<Model> model, const llama_context_params& parameters);

    llama_context* get() const { return context_.get(); }
    const Model& model() const { return *model_; }

    void begin_batch();
    // Returns the row. `hidden` is the state that an MTP head reads beside the token.
    int add(int sequence, int position, Token token, bool output, std::span<const float> hidden = {});
    Outcome decode(const std::atomic<bool>* interrupted = nullptr);
    std::span<const float> logits(int row) const;
    std::span<const float> hidden(int row) const;

    void trim(int sequence, int length);
    // Makes `target` use the cells of `source` for its first `length` tokens, or for all if that is negative.
    void share(int source, int target, int length = -1);
    State::Section save(int sequence, Extent extent) const;
    void restore(int sequence, Extent extent, std::string_view bytes);

private:
    std::shared_ptr<Model> model_;
    std::unique_ptr<llama_context, decltype(&llama_free)> context_{nullptr, llama_free};
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch_{nullptr, llama_batch_ext_free};
};

}  // namespace llama_actors
