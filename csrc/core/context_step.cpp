// A Context's step: draft, run, commit.
#include <algorithm>

#include "core/context.hpp"

namespace llama_actors {
namespace {

template <typename Item>
std::vector<int> sequences_of(const std::vector<Item>& items) {
    std::vector<int> sequences;
    for (const Item& item : items) sequences.push_back(item.sequence);
    return sequences;
}

}  // namespace

void Context::require_distinct(const std::vector<int>& sequences) const {
    std::vector<bool> seen(lengths_.size());
    for (const int sequence : sequences) {
        require_range("a sequence", sequence, 0, std::ssize(lengths_) - 1);
        require(!seen[sequence], "a sequence is named twice");
        seen[sequence] = true;
    }
}

void Context::start_sampling(int sequence, SamplerParameters parameters, const std::vector<Token>& history,
                             uint64_t produced) {
    const Call call(*this, {sequence});
    samplers_[sequence].emplace(target_->model(), std::move(parameters), history, produced);
}

std::vector<std::vector<Token>> Context::draft(const std::vector<DraftRequest>& requests) {
    const Call call(*this, sequences_of(requests));
    require(head_.has_value(), "this context has no MTP head");
    for (const DraftRequest& request : requests) {
        target_->model().require_tokens({&request.pending, 1});
        require_range("the number of drafts", request.count, 0, max_drafts_);
    }
    return head_->draft(requests, lengths_);
}

std::pair<Outcome, std::vector<std::vector<Sample>>> Context::run(const std::vector<Entry>& entries) {
    const Call call(*this, sequences_of(entries));
    int64_t rows = 0;
    for (const Entry& entry : entries) {
        require(!entry.tokens.empty(), "an entry needs tokens");
        target_->model().require_tokens(entry.tokens);
        require_range("samples", entry.samples, 0,
                      std::min<int64_t>(std::ssize(entry.tokens), 1 + max_drafts_));
        require(entry.samples == 0 || samplers_[entry.sequence], "the sequence has no sampler");
        require(entry.masks.empty() || std::ssize(entry.masks) == entry.samples, "each sample needs a mask");
        for (const std::string& mask : entry.masks) {
            require(std::ssize(mask) * 8 >= target_->model().vocabulary_size(),
                    "a mask needs a bit for each token");
        }
        rows += std::ssize(entry.tokens);
    }
    require_range("the tokens in a batch", rows, 1, llama_n_batch(target_->get()));

    std::vector<Span> spans;
    target_->begin_batch();
    int row = 0;
    for (const auto& [sequence, tokens, samples, masks] : entries) {
        spans.push_back({sequence, lengths_[sequence], row, tokens});
        const int count = static_cast<int>(tokens.size());
        for (int i = 0; i < count; ++i, ++row)
            target_->add(sequence, lengths_[sequence] + i, tokens[i], i >= count - samples);
    }

    const Outcome outcome = target_->decode(&interrupted_);
    std::vector<std::vector<Sample>> results;
    if (outcome == Outcome::done) {
        uncommitted_ = std::move(spans);
        for (const Entry& entry : entries) lengths_[entry.sequence] += static_cast<int>(entry.tokens.size());
        for (size_t i = 0; i < entries.size(); ++i) {
            results.push_back(
                sample(entries[i], uncommitted_[i].row + static_cast<int>(entries[i].tokens.size())));
        }
    } else if (outcome == Outcome::interrupted) {
        for (const Span& span : spans)
            rewindable() ? target_->trim(span.sequence, span.position) : clear(span.sequence);
    }
    return {outcome, std::move(results)};
}

std::vector<Sample> Context::sample(const Entry& entry, int end_row) {
    std::vector<Sample> samples;
    for (int left = entry.samples; left > 0; --left) {
        const Mask mask = entry.masks.empty() ? Mask{} : Mask{entry.masks[samples.size()]};
        samples.push_back(
            samplers_[entry.sequence]->sample(target_->logits(end_row - left), mask, candidates_));
        if (left > 1 && samples.back().token != *(entry.tokens.end() - (left - 1))) break;
    }
    return samples;
}

void Context::commit(const std::vector<int>& dropped) {
    const Exclusive exclusive(entered_);
    require(dropped.size() == uncommitted_.size(), "commit takes one count for each entry of the last run");
    for (size_t i = 0; i < dropped.size(); ++i) {
        require_range("the drafts to drop", dropped[i], 0,
                      std::min<int64_t>(std::ssize(uncommitted_[i].tokens) - 1, max_drafts_));
    }
    for (size_t i = 0; i < dropped.size(); ++i) {
        Span& span = uncommitted_[i];
        if (dropped[i] == 0) continue;
        target_->trim(span.sequence, lengths_[span.sequence] - dropped[i]);
        lengths_[span.sequence] -= dropped[i];
        span.tokens.resize(span.tokens.size() - dropped[i]);
    }
    settle();
}

void Context::settle() {
    const std::vector<Span> spans = std::exchange(uncommitted_, {});
    if (head_) head_->follow(*target_, spans);
}

}  // namespace llama_actors
