// A small model with the target's vocabulary. A pass costs it much the same for one token as for several, so
// the tokens that it has to follow wait in a backlog, and go in with the first pass of the next draft.
#include <algorithm>
#include <utility>

#include "core/drafter.hpp"

namespace llama_actors {
namespace {

constexpr size_t longest_backlog = 32;

class SmallModel final : public Drafter {
public:
    explicit SmallModel(const Pairing& pairing)
        : Drafter(pairing, LLAMA_CONTEXT_TYPE_DEFAULT, 0), backlogs_(pairing.parameters.n_seq_max) {}

    const char* kind() const override { return "model"; }

    void follow(const std::vector<Span>& spans) override {
        std::vector<int> behind;
        for (const Span& span : spans) {
            std::vector<Token>& backlog = backlogs_[span.sequence];
            backlog.insert(backlog.end(), span.tokens.begin(), span.tokens.end());
            if (backlog.size() >= longest_backlog) behind.push_back(span.sequence);
        }
        catch_up(behind);
    }

    Drafts draft(const std::vector<DraftRequest>& requests) override {
        // Recurrent memory cannot be cut, so it is saved after the backlog, and restored after the drafts.
        const bool is_recurrent = decoder_.model().recurrent();
        std::vector<int> sequences;
        size_t first_rows = 0;
        for (const DraftRequest& request : requests) {
            sequences.push_back(request.sequence);
            first_rows += backlogs_[request.sequence].size() + 1;
        }
        if (is_recurrent || first_rows > llama_n_batch(decoder_.get())) catch_up(sequences);
        std::vector<std::string> checkpoints;
        for (const DraftRequest& request : requests) {
            const bool needs_one = is_recurrent && request.position;
            checkpoints.push_back(needs_one ? decoder_.checkpoint(request.sequence) : "");
        }

        Drafts drafts(requests.size());
        while (extend(requests, drafts)) continue;
        for (size_t i = 0; i < requests.size(); ++i) {
            if (!checkpoints[i].empty()) decoder_.restore(sequences[i], Extent::partial, checkpoints[i]);
            decoder_.trim(sequences[i], requests[i].position);
        }
        return drafts;
    }

    void cut(int sequence, int length, bool keeps_carried) override {
        Drafter::cut(sequence, length, keeps_carried);
        std::vector<Token>& backlog = backlogs_[sequence];
        backlog.resize(
            std::clamp<int64_t>(length - decoder_.next_position(sequence), 0, std::ssize(backlog)));
    }

private:
    // One pass, which adds a token to each draft that wants more. Returns whether it did.
    bool extend(const std::vector<DraftRequest>& requests, Drafts& drafts) {
        std::vector<std::pair<size_t, int>> outputs;
        decoder_.begin_batch();
        for (size_t i = 0; i < requests.size(); ++i) {
            const auto [sequence, pending, count, position] = requests[i];
            const int depth = static_cast<int>(drafts[i].size());
            if (depth >= count) continue;
            int at = position + depth - static_cast<int>(backlogs_[sequence].size());
            for (const Token token : backlogs_[sequence]) add(sequence, at++, token, false);
            outputs.emplace_back(i, add(sequence, at, depth ? drafts[i].back() : pending, true));
        }
        if (outputs.empty() || decoder_.run() != Outcome::done) return false;
        for (const auto& [i, row] : outputs) {
            drafts[i].push_back(likeliest(row));
            backlogs_[requests[i].sequence].clear();
        }
        return true;
    }

    void catch_up(std::span<const int> sequences) override {
        decoder_.begin_batch();
        for (const int sequence : sequences) {
            int position = decoder_.next_position(sequence);
            for (const Token token : std::exchange(backlogs_[sequence], {})) {
                if (!decoder_.spare_rows()) {
                    run_or_throw();
                    decoder_.begin_batch();
                }
                add(sequence, position++, token, false);
            }
        }
        run_or_throw();
    }

    // The target's vocabulary may have more padding.
    int add(int sequence, int position, Token token, bool output) {
        return decoder_.add(sequence, position, std::min(token, decoder_.model().vocabulary_size() - 1),
                            output);
    }

    std::vector<std::vector<Token>> backlogs_;
};

}  // namespace

std::unique_ptr<Drafter> make_small_model(const Pairing& pairing) {
    return std::make_unique<SmallModel>(pairing);
}

}  // namespace llama_actors
