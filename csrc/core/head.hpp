// A multi-token prediction head, which drafts from the target model's hidden states.
//
// Its input at position p is the token at p and the target's hidden row for p - 1. So it has two
// kinds of state for each sequence: memory of its own, and the one row carried over from the target.
#pragma once

#include "core/decoder.hpp"

namespace llama_actors {

// Tokens that the target has just decoded and kept, and where they were in its batch.
struct Span {
    int sequence = 0;
    int position = 0;
    int row = 0;
    std::vector<Token> tokens;
    int drafts = 0;
    int excess = 0;  // Rows after the tokens, which have yet to be taken back.
};

struct DraftRequest {
    int sequence;
    Token pending;  // Sampled, but not yet decoded.
    int count;
};

class Head {
public:
    Head(std::shared_ptr<Model> model, Decoder& target, llama_context_params parameters, bool own_kernels);

    void follow(const Decoder& target, const std::vector<Span>& spans);
    // Leaves the head's state as it found it.
    std::vector<std::vector<Token>> draft(const std::vector<DraftRequest>& requests,
                                          const std::vector<int>& lengths);

    Decoder decoder;
    std::vector<std::vector<float>> carried;
};

}  // namespace llama_actors
