// Heads that draft a token at a time from the target's hidden states: MTP, Gemma 4's assistant and EAGLE-3.
//
// The input at position p is the token at p and a hidden row for p - 1, which is the one that is carried.
// Past the first draft the target has no such row yet, and the head's own output stands in for it.
#include <algorithm>

#include "core/checks.hpp"
#include "core/drafter.hpp"

namespace llama_actors {
namespace {

class Head : public Drafter {
public:
    void follow(const std::vector<Span>& spans) override {
        // Each head has its own layer in the same cells. So all but the last give the cells back, and the
        // next is given the same ones. If llama.cpp ever chooses others, only drafts get worse.
        for (int head = 0; head < heads_; ++head) {
            select(head);
            decoder_.begin_batch();
            for (const Span& span : spans) {
                if (head) decoder_.trim(span.sequence, span.position);
                for (int i = 0; i < std::ssize(span.tokens); ++i) {
                    if (span.position + i < first_position_) continue;
                    add(span.sequence, span.position + i, span.tokens[i], false,
                        i ? hidden(span.row + i - 1) : carried_[span.sequence]);
                }
            }
            run_or_throw();
        }
        for (const Span& span : spans) carry(span);
    }

    Drafts draft(const std::vector<DraftRequest>& requests) override {
        Drafts drafts(requests.size());
        std::vector<std::vector<std::vector<float>>> inputs;
        for (const DraftRequest& request : requests) inputs.push_back({carried_[request.sequence]});

        for (int depth = 0;; ++depth) {
            // A new head has yet to read the drafts so far. The last goes on for as long as is asked.
            const bool is_new_head = depth < heads_;
            if (is_new_head) select(depth);
            decoder_.begin_batch();
            std::vector<std::pair<size_t, int>> outputs;
            for (size_t i = 0; i < requests.size(); ++i) {
                const auto [sequence, pending, count, position] = requests[i];
                if (depth >= count) continue;
                if (is_new_head && depth) decoder_.trim(sequence, position);
                for (int at = is_new_head ? 0 : depth; at <= depth; ++at) {
                    const Token token = at ? drafts[i][at - 1] : pending;
                    add(sequence, has_own_memory() ? position + at : position, token, at == depth,
                        inputs[i][at]);
                }
                outputs.emplace_back(i, decoder_.rows() - 1);
            }
            if (outputs.empty() || decoder_.run() != Outcome::done) break;
            for (const auto& [i, row] : outputs) {
                drafts[i].push_back(likeliest(row));
                inputs[i].emplace_back(decoder_.hidden(row).begin(), decoder_.hidden(row).end());
            }
        }
        for (const DraftRequest& request : requests) cut(request.sequence, request.position, true);
        return drafts;
    }

protected:
    Head(const Pairing& pairing, llama_context_type type)
        : Drafter(pairing, type, llama_model_n_embd_out(pairing.model->get())) {
        llama_set_embeddings_nextn(decoder_.get(), true, /*masked=*/true);
    }

    // What the head reads for a row of the target's batch.
    virtual std::span<const float> hidden(int row) const { return target_.hidden(row); }

    virtual void add(int sequence, int position, Token token, bool output, std::span<const float> hidden) {
        decoder_.attach(decoder_.add(sequence, position, token, output), llama_batch_ext_set_embd_state,
                        hidden);
    }

    void carry(const Span& span) {
        std::ranges::copy(hidden(span.last_row()), carried_[span.sequence].begin());
    }

    int heads_ = 1;
    int first_position_ = 0;

private:
    void select(int head) {
        if (heads_ > 1) llama_set_nextn_layer_offset(decoder_.get(), head);
    }
};

// Checked before the context is made, since making it may abort.
const Pairing& as_wide_as_target(const Pairing& pairing) {
    if (!pairing.model->has_head()) throw NativeError("the file has no MTP head that llama.cpp can run");
    const int width = llama_model_n_embd_out(pairing.model->get()),
              target_width = llama_model_n_embd_out(pairing.target.model().get());
    if (width != target_width) {
        throw NativeError("the MTP head is " + std::to_string(width) + " wide and the model " +
                          std::to_string(target_width));
    }
    return pairing;
}

// One head for each place in a draft.
class MtpHeads final : public Head {
public:
    explicit MtpHeads(const Pairing& pairing) : Head(as_wide_as_target(pairing), LLAMA_CONTEXT_TYPE_MTP) {
        heads_ = llama_model_n_layer_nextn(pairing.model->get());
        llama_set_embeddings_nextn(target_.get(), true, /*masked=*/false);
    }

    const char* kind() const override { return "mtp"; }
};

// It attends to the target's memory and writes none, so all of its drafts stand at one position. It needs
// only the last hidden row, which lets the target skip its last layers for the rest of a prompt.
class Assistant final : public Head {
public:
    explicit Assistant(const Pairing& pairing) : Head(as_wide_as_target(pairing), LLAMA_CONTEXT_TYPE_MTP) {
        llama_set_embeddings_nextn(target_.get(), true, /*masked=*/true);
    }

    const char* kind() const override { return "mtp"; }

    void follow(const std::vector<Span>& spans) override {
        for (const Span& span : spans) span.samples ? carry(span) : cut(span.sequence, span.position, false);
    }

private:
    bool has_own_memory() const override { return false; }
};

// Its hidden rows are the target's features, put through an encoder. It was trained with each row one
// position earlier, which rotary encodings cannot tell, and so with nothing for the first token.
class Eagle3 final : public Head {
public:
    explicit Eagle3(const Pairing& pairing)
        : Head(pairing, LLAMA_CONTEXT_TYPE_DEFAULT), features_(*pairing.model, target_) {
        first_position_ = 1;
    }

    const char* kind() const override { return "eagle3"; }

    void follow(const std::vector<Span>& spans) override {
        constexpr int most_rows = 64;  // llama.cpp keeps room for logits for each, although it computes none.
        const int rows = std::ranges::max(spans, {}, &Span::row).last_row() + 1;
        encoded_.clear();
        for (int start = 0; start < rows; start += most_rows) {
            decoder_.begin_batch();
            int position = decoder_.next_position(0);  // The encoder ignores it, but llama.cpp checks it.
            for (int row = start; row < std::min(start + most_rows, rows); ++row)
                decoder_.add(0, {position++}, features_.of(row), /*output=*/true);
            run_or_throw(LLAMA_PROCESS_TYPE_ENCODE);
            for (int row = 0; row < decoder_.rows(); ++row)
                encoded_.emplace_back(decoder_.hidden(row).begin(), decoder_.hidden(row).end());
        }
        Head::follow(spans);
    }

private:
    std::span<const float> hidden(int row) const override { return encoded_[row]; }

    void add(int sequence, int position, Token token, bool output, std::span<const float> hidden) override {
        decoder_.attach(decoder_.add(sequence, position, token, output), llama_batch_ext_set_embd_token,
                        hidden);
    }

    Features features_;
    std::vector<std::vector<float>> encoded_;
};

}  // namespace

std::unique_ptr<Drafter> make_mtp_heads(const Pairing& pairing) {
    return std::make_unique<MtpHeads>(pairing);
}
std::unique_ptr<Drafter> make_assistant(const Pairing& pairing) {
    return std::make_unique<Assistant>(pairing);
}
std::unique_ptr<Drafter> make_eagle3(const Pairing& pairing) { return std::make_unique<Eagle3>(pairing); }

}  // namespace llama_actors
