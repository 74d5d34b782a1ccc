// A context that turns each of several texts into one vector, and keeps nothing between calls.
#pragma once

#include <optional>

#include "core/model.hpp"

namespace llama_actors {

struct EmbedderParameters {
    std::string pooling = "mean";
    int context_size = 512;  // The most tokens in one text.
    int batch_size = 512;    // The most tokens in several.
    int threads = 1;
    std::optional<bool> flash_attention;
};

class Embedder {
public:
    Embedder(std::shared_ptr<Model> model, const EmbedderParameters& parameters);

    // The floats in one result: a vector's dimensions, or a classifier's labels.
    int width() const { return width_; }
    int max_texts() const { return static_cast<int>(llama_n_seq_max(context_.get())); }

    // Any thread may make these two calls. The pulse rises with each node that the CPU computes.
    void set_interrupted(bool value) { interrupted_ = value; }
    uint64_t pulse() const { return pulse_; }

    // Returns the results end to end, or nothing when it is interrupted. A text that gives NaN spoils no
    // other.
    std::optional<std::vector<float>> embed(const std::vector<std::vector<Token>>& texts);

private:
    std::optional<std::vector<float>> run(std::span<const std::vector<Token>> texts);
    void fill_batch(std::span<const std::vector<Token>> texts);

    std::atomic<bool> entered_{false};
    std::atomic<bool> interrupted_{false};
    std::atomic<uint64_t> pulse_{0};
    std::shared_ptr<Model> model_;
    std::unique_ptr<llama_context, decltype(&llama_free)> context_{nullptr, llama_free};
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch_{nullptr, llama_batch_ext_free};
    int context_size_;
    int width_;
};

}  // namespace llama_actors
