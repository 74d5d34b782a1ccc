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
    std::vector<bool> seen(samplers_.size());
    for (const int sequence : sequences) {
        require_range("a sequence", sequence, 0, std::ssize(seen) - 1);
        require(!seen[sequence], "a sequence is named twice");
        seen[sequence] = true;
    }
}

void Context::start_sampling(int sequence, SamplerParameters parameters, const std::vector<Token>& history,
                             uint64_t produced) {
    const Call call(*this, {sequence});
    samplers_[sequence].emplace(target_->model(), std::move(parameters), history, produced);
}

Drafts Context::draft(std::vector<DraftRequest> requests) {
    const Call call(*this, sequences_of(requests));
    require(drafter_ != nullptr, "this context has no drafter");
    require_range("the requests for drafts", std::ssize(requests), 0, most_entries_);
    for (DraftRequest& request : requests) {
        target_->model().require_tokens({&request.pending, 1});
        require_range("the number of drafts", request.count, 0, max_drafts_);
        require(tiles_[request.sequence].entries.empty(), "a drafter cannot draft after an image");
        request.position = lengths_[request.sequence];
    }
    return drafter_->draft(requests);
}

std::pair<Outcome, std::vector<std::vector<Sample>>> Context::run(const std::vector<Entry>& entries) {
    const Call call(*this, sequences_of(entries));
    require_range("the entries in a step", std::ssize(entries), 1, most_entries_);
    int64_t rows = 0;
    for (const Entry& entry : entries) {
        require(!entry.tokens.empty(), "an entry needs tokens");
        require(!tiles_[entry.sequence].is_inside(lengths_[entry.sequence]), "the rest of a tile is missing");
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

    // llama.cpp cuts a recurrent model's batch into micro-batches of equal lengths, and a later one may move
    // an earlier one's state without its roll-back snapshots. Taking drafts back then fails, or silently
    // restores another sequence's state. So drafts go last, padded to fit one micro-batch.
    std::vector<std::vector<size_t>> batches;
    std::vector<size_t> last;
    for (size_t i = 0; i < entries.size(); ++i) {
        if (recurrent_ && entries[i].samples > 1) {
            last.push_back(i);
        } else {
            if (batches.empty() || !batches_) batches.emplace_back();
            batches.back().push_back(i);
        }
    }
    if (!last.empty()) batches.push_back(last);
    int padded_length = 0;
    for (const size_t i : last) {
        require(entries[i].samples == std::ssize(entries[i].tokens),
                "on a recurrent model, only one token may precede drafts");
        padded_length = std::max(padded_length, entries[i].samples);
    }
    require_range("the padded drafts in a batch", padded_length * std::ssize(last), 0,
                  llama_n_batch(target_->get()));

    std::vector<std::vector<Sample>> results(entries.size());
    Outcome outcome = Outcome::done;
    for (size_t i = 0; i < batches.size() && outcome == Outcome::done; ++i) {
        settle();
        outcome = decode(entries, batches[i], batches[i] == last ? padded_length : 0, results);
        if (outcome == Outcome::full && i) throw NativeError("the cache has no room for the rest of a step");
    }
    if (outcome == Outcome::done) return {outcome, std::move(results)};
    if (outcome == Outcome::interrupted) {
        for (const Entry& entry : entries) cut(entry.sequence, rewinds_ ? lengths_[entry.sequence] : 0);
    }
    return {outcome, {}};
}

Outcome Context::decode(const std::vector<Entry>& entries, const std::vector<size_t>& chosen,
                        int padded_length, std::vector<std::vector<Sample>>& results) {
    std::vector<Span> spans(entries.size());
    target_->begin_batch();
    int row = 0;
    for (const size_t index : chosen) {
        const auto& [sequence, tokens, samples, masks] = entries[index];
        const int count = static_cast<int>(tokens.size()), padding = std::max(padded_length - count, 0);
        spans[index] = {sequence, lengths_[sequence], row, tokens, samples, padding};
        const int first = position(sequence, lengths_[sequence]);
        for (int i = 0; i < count + padding; ++i, ++row) {
            const bool output = i >= count - samples && i < count;
            target_->add(sequence, first + i, tokens[std::min(i, count - 1)], output);
        }
    }
    const Outcome outcome = target_->run();
    if (outcome != Outcome::done) return outcome;
    uncommitted_ = std::move(spans);
    for (const size_t index : chosen) {
        const int count = static_cast<int>(entries[index].tokens.size());
        lengths_[entries[index].sequence] += count;
        results[index] = sample(entries[index], uncommitted_[index].row + count);
    }
    return outcome;
}

Outcome Context::run_tile(int sequence, const Tile& tile, int count) {
    const Call call(*this, {sequence});
    TileMap& map = tiles_[sequence];
    const bool begun = map.is_inside(lengths_[sequence]);
    const int start = begun ? map.entries.back().start : lengths_[sequence],
              done = lengths_[sequence] - start;
    const size_t width = llama_model_n_embd_inp(target_->model().get());
    require(tile.embeddings.size() == tile.rows * width, "the tile is for another model");
    require(!begun || map.entries.back().end == start + tile.rows, "another tile has been begun");
    require_range("a tile's rows in a batch", count, tile.causal ? 1 : tile.rows,
                  std::min<int>(tile.rows - done, llama_n_batch(target_->get())));

    const int first = map.position(start);
    target_->begin_batch();
    for (int row = done; row < done + count; ++row)
        target_->add(sequence, tile.position_of(first, row),
                     std::span(tile.embeddings).subspan(row * width, width));
    llama_set_causal_attn(target_->get(), tile.causal);
    const std::shared_ptr<void> reset(nullptr, [&](void*) { llama_set_causal_attn(target_->get(), true); });
    // Under M-RoPE the rows of a tile have one position in the cache, so some of them cannot be taken back.
    const Outcome outcome = target_->run(/*interruptible=*/false);
    if (outcome != Outcome::done) return outcome;
    if (!begun) map.entries.push_back({start, start + tile.rows, first + tile.positions});
    lengths_[sequence] += count;
    return outcome;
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
        require_range("the drafts to drop", dropped[i], 0, std::max(uncommitted_[i].samples - 1, 0));
    }
    for (size_t i = 0; i < dropped.size(); ++i) {
        Span& span = uncommitted_[i];
        span.excess += dropped[i];
        lengths_[span.sequence] -= dropped[i];
        span.tokens.resize(span.tokens.size() - dropped[i]);
    }
    settle();
}

void Context::settle() {
    std::vector<Span> spans = std::exchange(uncommitted_, {});
    for (const Span& span : spans) {
        if (span.excess) target_->trim(span.sequence, position(span.sequence, lengths_[span.sequence]));
    }
    std::erase_if(spans, [&](const Span& span) {
        return span.tokens.empty() || !tiles_[span.sequence].entries.empty();
    });
    if (drafter_ && !spans.empty()) drafter_->follow(spans);
}

}  // namespace llama_actors
