// A context that turns each of several texts into one vector, and keeps nothing between calls.
#pragma once

#include "core/runner.hpp"

namespace llama_actors {

struct EmbedderParameters {
    std::string pooling = "mean";
    int context_size = 512;  // The most tokens in one text.
    int batch_size = 512;    // The most tokens in several.
    int threads = 1;
    std::optional<bool> flash_attention;
    bool own_kernels = false;
};

class Embedder {
public:
    Embedder(std::shared_ptr<Model> model, const EmbedderParameters& parameters);

    // The floats in one result: a vector's dimensions, or a classifier's labels.
    int width() const { return width_; }
    int max_texts() const { return static_cast<int>(llama_n_seq_max(runner_.get())); }

    // Any thread may make these two calls.
    void set_interrupted(bool value) { runner_.set_interrupted(value); }
    uint64_t pulse() const { return runner_.pulse(); }

    void set_threads(int threads);

    // Returns the results end to end, or nothing when it is interrupted. A text that gives NaN spoils no
    // other.
    std::optional<std::vector<float>> embed(const std::vector<std::vector<Token>>& texts);

private:
    std::optional<std::vector<float>> run(std::span<const std::vector<Token>> texts);
    void fill_batch(std::span<const std::vector<Token>> texts);

    std::atomic<bool> entered_{false};
    Runner runner_;
    int context_size_;
    int width_;
};

}  // namespace llama_actors
