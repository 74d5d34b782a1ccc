// A runner with memory: the calls that the target model and its MTP head have in common.
// It trusts its arguments, which Context has checked.
#pragma once

#include "core/runner.hpp"
#include "core/state.hpp"

namespace llama_actors {

// Sliding-window and recurrent memory cannot be cut back far, so it is also saved by itself.
enum class Extent { whole, partial };

class Decoder : public Runner {
public:
    Decoder(std::shared_ptr<Model> model, const llama_context_params& parameters);

    std::span<const float> logits(int row) const;
    std::span<const float> hidden(int row) const;

    void trim(int sequence, int length);
    // Makes `target` use the cells of `source` for its first `length` tokens, or for all if that is negative.
    void share(int source, int target, int length = -1);
    State::Section save(int sequence, Extent extent) const;
    void restore(int sequence, Extent extent, std::string_view bytes);
};

}  // namespace llama_actors
