#include "core/drafter.hpp"

#include <algorithm>
#include <cstring>

#include "core/checks.hpp"

namespace llama_actors {
namespace {

// With `may_be_padded`, either may end in further tokens that are not text, as the sizes of one family do.
bool share_vocabulary(const Model& one, const Model& other, bool may_be_padded) {
    const auto [shorter, longer] =
        one.vocabulary_size() < other.vocabulary_size() ? std::pair(&one, &other) : std::pair(&other, &one);
    Token token = 0;
    for (; token < shorter->vocabulary_size(); ++token) {
        if (std::strcmp(llama_vocab_get_text(one.vocabulary(), token),
                        llama_vocab_get_text(other.vocabulary(), token)))
            return false;
    }
    for (; token < longer->vocabulary_size(); ++token) {
        if (!may_be_padded || llama_vocab_get_attr(longer->vocabulary(), token) & LLAMA_TOKEN_ATTR_NORMAL)
            return false;
    }
    return true;
}

llama_context_params paired(const Pairing& pairing, llama_context_type type) {
    llama_context_params parameters = pairing.parameters;
    parameters.ctx_type = type;
    parameters.ctx_other = pairing.target.get();
    parameters.n_rs_seq = 0;
    if (type == LLAMA_CONTEXT_TYPE_MTP) return parameters;  // It is one more layer of the target.

    parameters.rope_freq_base = 0;
    // Each sequence has its own copy of a sliding window, even where the target holds a shared prefix once.
    const uint32_t window = std::min<uint32_t>(llama_model_n_swa(pairing.model->get()), parameters.n_ctx);
    parameters.n_ctx = std::max(parameters.n_ctx, window * parameters.n_seq_max + parameters.n_batch);
    return parameters;
}

}  // namespace

std::unique_ptr<Drafter> make_drafter(const Pairing& pairing) {
    const Model &model = *pairing.model, &target = pairing.target.model();
    const std::string architecture = model.value_of("general.architecture");
    const auto make = architecture == "gemma4-assistant" ? make_assistant
                      : architecture == "eagle3"         ? make_eagle3
                      : architecture == "dflash"         ? make_dflash
                      : model.is_for_mtp()               ? make_mtp_heads
                                                         : make_small_model;
    // A head may borrow the target's output layer, so its vocabulary must be of the same size.
    if (!share_vocabulary(model, target, /*may_be_padded=*/make == make_small_model))
        throw NativeError("the drafter has another vocabulary than the model");
    return make(pairing);
}

Drafter::Drafter(const Pairing& pairing, llama_context_type type, int carried_width)
    : target_(pairing.target),
      decoder_(pairing.model, paired(pairing, type), pairing.own_kernels),
      carried_(pairing.parameters.n_seq_max, std::vector<float>(carried_width)) {}

void Drafter::cut(int sequence, int length, bool keeps_carried) {
    if (has_own_memory()) decoder_.trim(sequence, length);
    if (!keeps_carried) std::ranges::fill(carried_[sequence], 0.0f);
}

void Drafter::share(int from, int to, int start, int end) {
    catch_up(std::array{from, to});
    if (has_own_memory()) decoder_.share(from, to, start, end);
    carried_[to] = end < 0 ? carried_[from] : std::vector<float>(carried_[from].size());
}

void Drafter::unshare(int from, int to) {
    if (has_own_memory()) decoder_.unshare(from, to);
}

std::array<State::Section, 2> Drafter::save(int sequence, Extent extent) {
    catch_up(std::array{sequence});
    const std::vector<float>& carried = carried_[sequence];
    return {has_own_memory() ? decoder_.save(sequence, extent) : State::Section{},
            State::Section::of(carried.data(), carried.size() * sizeof(float))};
}

void Drafter::restore(int sequence, Extent extent, std::string_view memory, std::string_view carried) {
    const std::span<std::byte> row = std::as_writable_bytes(std::span(carried_[sequence]));
    if (carried.size() != row.size()) throw NativeError("the saved state has another shape");
    std::ranges::copy(std::as_bytes(std::span(carried)), row.begin());
    if (has_own_memory()) decoder_.restore(sequence, extent, memory);
}

void Drafter::run_or_throw(llama_process_type type) {
    if (decoder_.rows() && decoder_.run(/*interruptible=*/false, type) != Outcome::done)
        throw NativeError("the drafter has run out of memory cells");
}

Token Drafter::likeliest(int row) const {
    const std::span<const float> logits = decoder_.logits(row);
    const auto known = logits.first(std::min<size_t>(logits.size(), target_.model().vocabulary_size()));
    return static_cast<Token>(std::ranges::max_element(known) - known.begin());
}

Features::Features(const Model& drafter, Decoder& target)
    : target_(target), layers_(drafter.target_layers()) {
    const llama_model* weights = target.model().get();
    hidden_layer_ = drafter.value_of("general.architecture") == "eagle3" ? llama_model_n_layer(weights) : -1;
    row_.resize(layers_.size() * llama_model_n_embd(weights));
    for (const int layer : layers_) {
        require_range("a layer that the drafter reads", layer, 0, llama_model_n_layer(weights));
        if (layer == hidden_layer_)
            llama_set_embeddings_nextn(target.get(), true, /*masked=*/false);
        else
            llama_set_embeddings_layer_inp(target.get(), layer, true);
    }
}

std::span<const float> Features::of(int row) {
    const size_t width = row_.size() / layers_.size();
    auto out = row_.begin();
    for (const int layer : layers_) {
        const float* values = layer == hidden_layer_
                                  ? target_.hidden(row).data()
                                  : llama_get_embeddings_layer_inp(target_.get(), layer) + row * width;
        out = std::copy_n(values, width, out);
    }
    return row_;
}

}  // namespace llama_actors
