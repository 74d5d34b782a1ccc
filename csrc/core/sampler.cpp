#include "core/sampler.hpp"

#include <algorithm>
#include <cmath>

#include "core/checks.hpp"
#include "core/hash.hpp"

namespace llama_actors {
namespace {

constexpr int max_penalty_window = 1 << 24;

bool likelier(const llama_token_data& a, const llama_token_data& b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// The `count` likeliest allowed tokens, in no order. NaN and minus infinity are never among them.
void select_likeliest(std::span<const float> logits, Mask mask, size_t count,
                      std::vector<llama_token_data>& best) {
    best.clear();
    float threshold = -INFINITY;
    const auto prune = [&] {
        std::ranges::nth_element(best, best.begin() + count - 1, likelier);
        best.resize(count);
        threshold = best.back().logit;
    };
    for (size_t token = 0; token < logits.size(); ++token) {
        if (logits[token] > threshold && mask.allows(token)) [[unlikely]] {
            best.push_back({static_cast<Token>(token), logits[token], 0});
            if (best.size() == 2 * count) prune();
        }
    }
    if (best.size() > count) prune();
}

// The model's own probabilities, before bias, penalties and temperature.
void add_logprobs(Sample& sample, std::span<const float> logits, size_t count,
                  std::vector<llama_token_data>& best) {
    select_likeliest(logits, {}, count + 1, best);
    std::ranges::sort(best, likelier);
    const float top = best.front().logit;
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - top);
    const float normalizer = top + static_cast<float>(std::log(total));
    sample.logprob = logits[sample.token] - normalizer;
    for (size_t i = 0; i < std::min(count, best.size()); ++i) {
        sample.alternatives.emplace_back(best[i].id, best[i].logit - normalizer);
    }
}

}  // namespace

Sampler::Sampler(const Model& model, SamplerParameters parameters, std::span<const Token> history,
                 uint64_t produced)
    : parameters_(std::move(parameters)),
      chain_(llama_sampler_chain_init(llama_sampler_chain_default_params()), llama_sampler_free),
      produced_(produced) {
    const SamplerParameters& p = parameters_;
    const int vocabulary_size = model.vocabulary_size();
    require(std::isfinite(p.temperature) && p.temperature >= 0,
            "temperature must be finite, and zero or more");
    require(p.top_p >= 0 && p.top_p <= 1 && p.min_p >= 0 && p.min_p <= 1,
            "top_p and min_p must be from 0 to 1");
    require(p.repeat_penalty >= 1e-3f && p.repeat_penalty <= 1e3f,
            "repeat_penalty must be from 0.001 to 1000");
    require(std::abs(p.presence_penalty) <= 1e3f && std::abs(p.frequency_penalty) <= 1e3f,
            "presence_penalty and frequency_penalty must be from -1000 to 1000");
    require_range("top_k", p.top_k, 0, INT32_MAX);
    require_range("penalty_window", p.penalty_window, 0, max_penalty_window);
    require_range("logprobs", p.logprobs.value_or(0), 0, vocabulary_size);
    model.require_tokens(history);
    for (const auto& [token, bias] : p.logit_bias) {
        model.require_tokens({&token, 1});
        require(bias <= 1e6f, "a logit bias must be at most 1,000,000");
        bias_[token] = bias;
    }
    int32_t suppressed_count = 0;
    const Token* suppressed = llama_vocab_get_suppress_tokens(model.vocabulary(), &suppressed_count);
    for (const Token token : std::span(suppressed, suppressed_count)) {
        if (token >= 0 && token < vocabulary_size) bias_[token] = -INFINITY;
    }

    const bool greedy = p.temperature == 0;
    const int top_k = greedy ? 1 : p.top_k;
    llama_sampler_chain_add(
        chain_.get(), llama_sampler_init_penalties(
                          /*n_vocab=*/vocabulary_size, /*penalty_last_n=*/p.penalty_window,
                          /*penalty_repeat=*/p.repeat_penalty,
                          /*penalty_freq=*/p.frequency_penalty, /*penalty_present=*/p.presence_penalty));
    if (!greedy) {
        llama_sampler_chain_add(chain_.get(), llama_sampler_init_top_k(top_k));
        llama_sampler_chain_add(chain_.get(), llama_sampler_init_top_p(p.top_p, 1));
        llama_sampler_chain_add(chain_.get(), llama_sampler_init_min_p(p.min_p, 1));
    }
    for (const Token token : history.last(std::min<size_t>(history.size(), p.penalty_window))) {
        llama_sampler_accept(chain_.get(), token);
    }

    // Bias and penalties move only so many tokens out of the top k, so the rest of the vocabulary
    // can be left out. A penalty that rewards could lift any token in.
    const bool rewards = p.repeat_penalty < 1 || p.presence_penalty < 0 || p.frequency_penalty < 0;
    const bool penalizes = p.repeat_penalty > 1 || p.presence_penalty > 0 || p.frequency_penalty > 0;
    shortlist_size_ =
        top_k == 0 || rewards ? vocabulary_size : top_k + bias_.size() + (penalizes ? p.penalty_window : 0);
}

Sample Sampler::sample(std::span<const float> logits, Mask mask, std::vector<llama_token_data>& candidates) {
    shortlist(logits, mask, candidates);
    Sample sample;
    if (candidates.empty()) return sample;
    llama_token_data_array remaining{candidates.data(), candidates.size(), -1, false};
    llama_sampler_apply(chain_.get(), &remaining);
    sample.token = draw(remaining);
    llama_sampler_accept(chain_.get(), sample.token);
    ++produced_;
    if (parameters_.logprobs) add_logprobs(sample, logits, *parameters_.logprobs, candidates);
    return sample;
}

void Sampler::shortlist(std::span<const float> logits, Mask mask,
                        std::vector<llama_token_data>& candidates) const {
    select_likeliest(logits, mask, shortlist_size_, candidates);
    std::erase_if(candidates,
                  [&](const llama_token_data& candidate) { return bias_.contains(candidate.id); });
    for (const auto& [token, bias] : bias_) {
        if (mask.allows(token)) candidates.push_back({token, logits[token] + bias, 0});
    }
    // llama.cpp's samplers assert on values that cannot be ordered or summed.
    std::erase_if(candidates,
                  [](const llama_token_data& candidate) { return !std::isfinite(candidate.logit); });
}

// The Gumbel-max trick: each token has its own noise, so the choice does not depend on the order of
// the candidates, and a small change in the logits changes it only at a near-tie.
Token Sampler::draw(const llama_token_data_array& candidates) const {
    const uint64_t key = mix(mix(parameters_.seed) ^ produced_);
    Token chosen = candidates.data[0].id;
    double best = -INFINITY;
    for (const llama_token_data& candidate : std::span(candidates.data, candidates.size)) {
        double score = candidate.logit;
        if (parameters_.temperature > 0) {
            const double uniform = (static_cast<double>(mix(key + candidate.id) >> 12) + 0.5) * 0x1p-52;
            score -= parameters_.temperature * std::log(-std::log(uniform));
        }
        if (score > best || (score == best && candidate.id < chosen)) {
            best = score;
            chosen = candidate.id;
        }
    }
    return chosen;
}

}  // namespace llama_actors
