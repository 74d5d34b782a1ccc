// Numbered sequences that share one KV cache. A sequence's state is the target's memory, plus the drafter's
// when there is one, and every operation here treats them as one. Positions are never passed in: the context
// knows each sequence's length. Each row of a tile counts as a token, and a sequence cannot be cut inside a
// tile. The drafter follows a sequence only up to its first tile.
#pragma once

#include "core/checks.hpp"
#include "core/drafter.hpp"
#include "core/sampler.hpp"
#include "core/tile.hpp"

namespace llama_actors {

struct ContextParameters {
    int cache_size = 256;
    int batch_size = 256;
    int sequences = 1;
    int idle_sequences = 0;  // More of them, although no step holds more than `sequences`.
    int draft_tokens = 0;
    int threads = 1;
    std::string key_type = "f16";
    std::string value_type = "f16";
    std::optional<bool> flash_attention;
    bool own_kernels = false;
    std::optional<std::string> rope_scaling;
    float rope_factor = 0;  // Zero, here and below, is the model's own value.
    float rope_base = 0;
    int rope_original_context = 0;
    std::vector<std::pair<std::string, float>> adapters;
    // What the caller has found to be safe with the memory of this model and of its drafter.
    bool rewinds = false;  // Cutting a sequence anywhere, which needs a memory with no partial state.
    bool batches = false;  // Decoding several sequences at once.
};

// Tokens to append to a sequence. The last `samples` of them get logits. When there are several,
// all but the first are drafts: sampling goes on only while it agrees with them.
struct Entry {
    int sequence;
    std::vector<Token> tokens;
    int samples;
    std::vector<std::string> masks;  // One for each sample, or none.
};

class Context {
public:
    Context(std::shared_ptr<Model> model, const ContextParameters& parameters,
            std::shared_ptr<Model> drafter);

    int max_drafts() const { return max_drafts_; }
    const char* drafter() const { return drafter_ ? drafter_->kind() : nullptr; }
    uint64_t fingerprint() const { return fingerprint_; }
    int threads() const { return llama_n_threads(target_->get()); }  // Those of the last step.
    NodeCounts own_nodes() const { return target_->own_nodes(); }
    // What llama.cpp said as it made the context, which includes the sizes of its buffers.
    const std::vector<std::string>& opening_log() const { return opening_log_; }

    // Any thread may make these two calls.
    void set_interrupted(bool value) { target_->set_interrupted(value); }
    uint64_t pulse() const { return target_->pulse() + (drafter_ ? drafter_->pulse() : 0); }

    void start_sampling(int sequence, SamplerParameters parameters, const std::vector<Token>& history,
                        uint64_t produced);
    Drafts draft(std::vector<DraftRequest> requests);
    // When it is interrupted, the sequences are as they were if rewindable, and otherwise empty.
    std::pair<Outcome, std::vector<std::vector<Sample>>> run(const std::vector<Entry>& entries);
    // Appends so many more of a tile's rows. It cannot be interrupted.
    Outcome run_tile(int sequence, const Tile& tile, int count);
    // Drops the given number of rejected drafts from each entry of the last run. Any other call
    // commits that run whole.
    void commit(const std::vector<int>& dropped);

    void rewind(int sequence, int length, std::optional<std::string_view> checkpoint);
    void copy(int source, int target);
    // A rewindable sequence can be saved in segments, so that a prefix that many have is kept once.
    State save(int sequence, int start, std::optional<int> end);
    State checkpoint(int sequence);
    // The sequence keeps its first `keep` tokens, and takes the rest from a state that goes on from there.
    void restore(int sequence, std::string_view state, int keep);

private:
    struct Call;
    struct Spare;

    void require_distinct(const std::vector<int>& sequences) const;
    Outcome decode(const std::vector<Entry>& entries, const std::vector<size_t>& chosen, int padded_length,
                   std::vector<std::vector<Sample>>& results);
    std::vector<Sample> sample(const Entry& entry, int end_row);
    void settle();
    int position(int sequence, int index) const;
    void cut(int sequence, int length);
    void clear(int sequence) { cut(sequence, 0); }
    void share(int source, int target, int start, int end);
    State dump(int sequence, Extent extent);
    void load(int sequence, Extent extent, std::string_view state);

    std::atomic<bool> entered_{false};
    // In this order, so that the drafter is freed before the target, and the target before its adapters.
    std::vector<Adapter> adapters_;
    std::optional<Decoder> target_;
    std::unique_ptr<Drafter> drafter_;
    std::vector<std::optional<Sampler>> samplers_;
    std::vector<llama_token_data> candidates_;
    std::vector<int> lengths_;
    std::vector<TileMap> tiles_;
    std::vector<Span> uncommitted_;
    bool recurrent_;
    bool rewinds_;
    bool batches_;
    int most_entries_;
    int max_drafts_;
    uint64_t fingerprint_;
    std::vector<std::string> opening_log_;
};

// Every public call starts with one of these.
struct Context::Call : Exclusive {
    Call(Context& context, const std::vector<int>& sequences) : Exclusive(context.entered_) {
        require(!context.target_->model().dry_run(), "the context of a dry run cannot be used");
        context.require_distinct(sequences);
        context.settle();
    }
};

}  // namespace llama_actors
