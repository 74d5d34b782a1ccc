// DFlash, which drafts a whole block in one pass. Its memory is made from the target's features, and a block
// is the pending token and then mask tokens, which all see each other.
#include <charconv>

#include "core/checks.hpp"
#include "core/drafter.hpp"

namespace llama_actors {
namespace {

class DFlash final : public Drafter {
public:
    explicit DFlash(const Pairing& pairing)
        : Drafter(pairing, LLAMA_CONTEXT_TYPE_DEFAULT, 0),
          features_(*pairing.model, target_),
          mask_(llama_vocab_mask(pairing.model->vocabulary())) {
        if (mask_ == LLAMA_TOKEN_NULL) throw NativeError("the DFlash file has no mask token");
        const std::string size = pairing.model->value_of("dflash.block_size");
        std::from_chars(size.data(), size.data() + size.size(), block_size_);
        llama_set_causal_attn(decoder_.get(), pairing.model->value_of("dflash.attention.causal") == "true");
    }

    const char* kind() const override { return "dflash"; }
    int max_drafts() const override { return std::max(block_size_ - 1, 0); }

    void follow(const std::vector<Span>& spans) override {
        decoder_.begin_batch();
        for (const Span& span : spans) {
            for (int i = 0; i < std::ssize(span.tokens); ++i) {
                const int position = span.position + i;
                decoder_.add(span.sequence, {position, position, position}, features_.of(span.row + i));
            }
        }
        run_or_throw();
    }

    Drafts draft(const std::vector<DraftRequest>& requests) override {
        std::vector<std::vector<int>> rows(requests.size());
        decoder_.begin_batch();
        for (size_t i = 0; i < requests.size(); ++i) {
            const auto [sequence, pending, count, position] = requests[i];
            if (!count || 1 + count > decoder_.spare_rows()) continue;
            // Its graph gives logits for all rows or for none.
            decoder_.add(sequence, position, pending, /*output=*/true);
            for (int at = 1; at <= count; ++at)
                rows[i].push_back(decoder_.add(sequence, position + at, mask_, true));
        }
        Drafts drafts(requests.size());
        if (!decoder_.rows() || decoder_.run() != Outcome::done) return drafts;
        for (size_t i = 0; i < requests.size(); ++i) {
            for (const int row : rows[i]) drafts[i].push_back(likeliest(row));
            decoder_.trim(requests[i].sequence, requests[i].position);
        }
        return drafts;
    }

private:
    Features features_;
    Token mask_;
    int block_size_ = 16;
};

}  // namespace

std::unique_ptr<Drafter> make_dflash(const Pairing& pairing) {
    if (llama_model_dflash_variant(pairing.model->get()) != LLAMA_DFLASH_VARIANT_DFLASH)
        throw NativeError("only plain DFlash is supported, and this file is DFlash 2, DSpark or LiliCorr");
    return std::make_unique<DFlash>(pairing);
}

}  // namespace llama_actors
