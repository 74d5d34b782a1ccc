// Chooses one request's tokens from rows of logits.
#pragma once

#include <optional>
#include <utility>

#include "core/model.hpp"

namespace llama_actors {

struct SamplerParameters {
    float temperature = 0;
    int top_k = 0;
    float top_p = 1;
    float min_p = 0;
    float repeat_penalty = 1;
    float presence_penalty = 0;
    float frequency_penalty = 0;
    int penalty_window = 0;
    uint64_t seed = 0;
    std::vector<std::pair<Token, float>> logit_bias;
    std::optional<int> logprobs;  // How many alternatives to give, if any logprobs are wanted.
};

struct Sample {
    Token token = LLAMA_TOKEN_NULL;  // Stays null if the logits leave nothing to choose.
    float logprob = 0;
    std::vector<std::pair<Token, float>> alternatives;
};

// Bit i allows token i. An empty mask allows every token.
struct Mask {
    std::string_view bits;

    bool allows(size_t token) const { return bits.empty() || (bits[token / 8] >> (token % 8) & 1); }
};

// The draw for output token i depends only on the seed and i. So a sampler that is rebuilt from
// `history`, whose last `produced` tokens are output, goes on exactly as the first one would have.
class Sampler {
public:
    Sampler(const Model& model, SamplerParameters parameters, std::span<const Token> history,
            uint64_t produced);

    // `candidates` is scratch space, which all the samplers of a context share.
    Sample sample(std::span<const float> logits, Mask mask, std::vector<llama_token_data>& candidates);

private:
    void shortlist(std::span<const float> logits, Mask mask, std::vector<llama_token_data>& candidates) const;
    Token draw(const llama_token_data_array& candidates) const;

    SamplerParameters parameters_;
    std::unique_ptr<llama_sampler, decltype(&llama_sampler_free)> chain_;
    std::map<Token, float> bias_;
    size_t shortlist_size_;
    uint64_t produced_;
};

}  // namespace llama_actors
