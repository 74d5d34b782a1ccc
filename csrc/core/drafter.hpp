// Whatever guesses a model's next tokens with weights of its own.
//
// Each kind says how it follows the tokens that the target keeps, and how it drafts. Their state has one
// shape: a decoder's memory, and for each sequence a row carried over from the target, which may be empty. So
// cutting, sharing, saving and restoring are the same for all. Positions here are token indices, since a
// drafter follows a sequence only up to its first tile.
#pragma once

#include <climits>

#include "core/decoder.hpp"

namespace llama_actors {

// Tokens that the target has just decoded and kept, and where they were in its batch.
struct Span {
    int sequence = 0;
    int position = 0;
    int row = 0;
    std::vector<Token> tokens;
    int samples = 0;  // So many of its last rows had logits, before any were taken back.
    int excess = 0;   // Rows after the tokens, which have yet to be taken back.

    int last_row() const { return row + static_cast<int>(tokens.size()) - 1; }
};

struct DraftRequest {
    int sequence;
    Token pending;  // Sampled, but not yet decoded.
    int count;
    int position = 0;  // Of the pending token.
};

using Drafts = std::vector<std::vector<Token>>;

// What every kind is made from. The parameters are the target's.
struct Pairing {
    std::shared_ptr<Model> model;
    Decoder& target;
    llama_context_params parameters;
    bool own_kernels;
};

class Drafter {
public:
    virtual ~Drafter() = default;

    virtual const char* kind() const = 0;
    virtual int max_drafts() const { return INT_MAX; }
    // Called while the target still has the outputs of the batch that the spans were in.
    virtual void follow(const std::vector<Span>& spans) = 0;
    // Leaves none of the drafts in its state. It gives fewer than were asked for if its cache is full.
    virtual Drafts draft(const std::vector<DraftRequest>& requests) = 0;

    // Without its carried row a sequence goes on with zeros, which spoils one cell of the drafter's memory.
    virtual void cut(int sequence, int length, bool keeps_carried);
    // As the decoder's calls of the same names.
    void share(int from, int to, int start, int end);
    void unshare(int from, int to);
    std::array<State::Section, 2> save(int sequence, Extent extent);
    void restore(int sequence, Extent extent, std::string_view memory, std::string_view carried);

    uint64_t pulse() const { return decoder_.pulse(); }

protected:
    Drafter(const Pairing& pairing, llama_context_type type, int carried_width);

    // Decodes whatever `follow` has put off.
    virtual void catch_up(std::span<const int> /*sequences*/) {}
    virtual bool has_own_memory() const { return true; }

    void run_or_throw(llama_process_type type = LLAMA_PROCESS_TYPE_DECODE);
    Token likeliest(int row) const;

    Decoder& target_;
    Decoder decoder_;
    std::vector<std::vector<float>> carried_;
};

// What EAGLE-3 and DFlash read: the inputs of several of the target's layers, side by side.
class Features {
public:
    Features(const Model& drafter, Decoder& target);

    // For a row of the target's last batch. The next call overwrites it.
    std::span<const float> of(int row);

private:
    Decoder& target_;
    std::span<const int32_t> layers_;
    int hidden_layer_;  // The one that stands for the target's final hidden state, if any.
    std::vector<float> row_;
};

// By the model's architecture. Throws NativeError if it cannot draft for this target.
std::unique_ptr<Drafter> make_drafter(const Pairing& pairing);

std::unique_ptr<Drafter> make_mtp_heads(const Pairing& pairing);
std::unique_ptr<Drafter> make_assistant(const Pairing& pairing);
std::unique_ptr<Drafter> make_eagle3(const Pairing& pairing);
std::unique_ptr<Drafter> make_dflash(const Pairing& pairing);
std::unique_ptr<Drafter> make_small_model(const Pairing& pairing);

}  // namespace llama_actors
