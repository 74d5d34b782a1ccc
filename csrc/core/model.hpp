// Weights and vocabulary. Immutable once loaded, so any number of threads may share one.
#pragma once

#include <llama.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace llama_actors {

using Token = llama_token;

// Lets another thread watch a load, and call it off.
struct LoadMonitor {
    std::atomic<float> fraction{0};
    std::atomic<bool> cancelled{false};
};

struct ModelParameters {
    bool vocabulary_only = false;
    bool dry_run = false;  // Nothing is read or allocated, for the model or for its contexts.
    bool load_mtp = false;
    int gpu_layers = -1;
    std::string split_mode = "layer";
    std::vector<float> tensor_split;
    std::vector<std::string> devices;  // Those beside the CPU that may hold layers.
    std::string cpu_tensors;           // A regex for the names of those that stay on the CPU.
};

using Adapter = std::unique_ptr<llama_adapter_lora, std::function<void(llama_adapter_lora*)>>;

class Model : public std::enable_shared_from_this<Model> {
public:
    Model(const std::string& path, const ModelParameters& parameters, LoadMonitor* monitor);

    llama_model* get() const { return model_.get(); }
    const llama_vocab* vocabulary() const { return llama_model_get_vocab(get()); }
    int vocabulary_size() const { return llama_vocab_n_tokens(vocabulary()); }
    bool has_weights() const { return has_weights_; }
    bool dry_run() const { return dry_run_; }
    bool recurrent() const { return llama_model_is_recurrent(get()) || llama_model_is_hybrid(get()); }
    bool is_for_mtp() const { return is_for_mtp_; }
    bool has_head() const { return has_head_; }
    std::span<const int32_t> target_layers() const;  // Those of another model, which a drafter reads.
    std::string description() const;
    std::map<std::string, std::string> metadata() const;
    std::string value_of(const char* key) const;  // Empty if there is none.

    // Adds no BOS or EOS, and strips no accents. Without `special`, user-defined tokens are still matched.
    std::vector<Token> tokenize(std::string_view text, bool special) const;
    std::string detokenize(const std::vector<Token>& tokens, bool special) const;
    std::string piece(Token token, bool special) const;
    std::vector<Token> tokens_with(int attributes) const;
    std::vector<Token> end_tokens() const;
    void require_tokens(std::span<const Token> tokens) const;

    Adapter load_adapter(const std::string& path);

private:
    std::unique_ptr<llama_model, decltype(&llama_model_free)> model_{nullptr, llama_model_free};
    bool has_weights_;
    bool dry_run_;
    bool is_for_mtp_;
    bool has_head_ = false;
    std::mutex adapters_mutex_;  // llama.cpp lists a model's adapters without a lock.
};

// Each tensor's bytes, by its name. Reads only the file's header.
std::map<std::string, size_t> tensor_sizes(const std::string& path);
// Its texts, flags and unsigned numbers, likewise. A projector has no vocabulary, so it cannot be a Model.
// This refuses a file that is cut short, which libmtmd would load and compute nonsense with.
std::map<std::string, std::string> header_values(const std::string& path);

}  // namespace llama_actors
