// A runner with memory: the calls that the target model and its drafter have in common.
// It trusts its arguments, which Context has checked.
#pragma once

#include "core/runner.hpp"
#include "core/state.hpp"

namespace llama_actors {

// Sliding-window and recurrent memory cannot be cut back far, so it is also saved by itself.
enum class Extent { whole, partial };

class Decoder : public Runner {
public:
    Decoder(std::shared_ptr<Model> model, const llama_context_params& parameters, bool own_kernels);

    std::span<const float> logits(int row) const;
    std::span<const float> hidden(int row) const;

    void trim(int sequence, int length);
    // Adds to `target` the cells of `source` from `start` to `end`, which is all the rest if it is negative.
    void share(int source, int target, int start = 0, int end = -1);
    // Sharing alone is silently wrong for recurrent memory after a roll-back, and would pin the cells of a
    // sliding window. So after it, this gives `target` that part of the state for itself.
    void unshare(int source, int target);
    int first_position(int sequence) const;
    int next_position(int sequence) const;
    std::string checkpoint(int sequence) const;  // Its partial state.
    State::Section save(int sequence, Extent extent) const;
    void restore(int sequence, Extent extent, std::string_view bytes);
};

}  // namespace llama_actors
