#include "core/head.hpp"

#include <algorithm>
#include <cstring>

#include "core/checks.hpp"

namespace llama_actors {
namespace {

std::shared_ptr<Model> matching(std::shared_ptr<Model> head, const Model& target) {
    if (!head->has_head()) throw NativeError("the file has no MTP head that llama.cpp can run");
    const int width = llama_model_n_embd_out(head->get()),
              target_width = llama_model_n_embd_out(target.get());
    if (width != target_width) {
        throw NativeError("the MTP head is " + std::to_string(width) + " wide and the model " +
                          std::to_string(target_width));
    }
    bool same = head->vocabulary_size() == target.vocabulary_size();
    for (Token token = 0; same && token < target.vocabulary_size(); ++token) {
        same = !std::strcmp(llama_vocab_get_text(head->vocabulary(), token),
                            llama_vocab_get_text(target.vocabulary(), token));
    }
    if (!same) throw NativeError("the MTP head has another vocabulary than the model");
    return head;
}

llama_context_params paired(llama_context_params parameters, Decoder& target) {
    parameters.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    parameters.ctx_other = target.get();
    parameters.n_rs_seq = 0;
    return parameters;
}

}  // namespace

Head::Head(std::shared_ptr<Model> model, Decoder& target, llama_context_params parameters, bool own_kernels)
    : decoder(matching(std::move(model), target.model()), paired(parameters, target), own_kernels),
      carried(parameters.n_seq_max, std::vector<float>(llama_model_n_embd_out(target.model().get()))) {
    if (llama_get_ctx_other(decoder.get()))
        throw NativeError("an MTP head that shares the model's memory is not supported");
    llama_set_embeddings_nextn(target.get(), true, /*masked=*/false);
    llama_set_embeddings_nextn(decoder.get(), true, /*masked=*/true);
}

void Head::follow(const Decoder& target, const std::vector<Span>& spans) {
    decoder.begin_batch();
    int rows = 0;
    for (const Span& span : spans) {
        std::vector<float>& previous = carried[span.sequence];
        for (int i = 0; i < std::ssize(span.tokens); ++i, ++rows) {
            decoder.add(span.sequence, span.position + i, span.tokens[i], false, previous);
            std::ranges::copy(target.hidden(span.row + i), previous.begin());
        }
    }
    if (rows && decoder.run() != Outcome::done) throw NativeError("the MTP head has run out of memory cells");
}

std::vector<std::vector<Token>> Head::draft(const std::vector<DraftRequest>& requests,
                                            const std::vector<int>& lengths) {
    std::vector<std::vector<Token>> drafts(requests.size());
    std::vector<int> rows(requests.size());
    for (int depth = 0;; ++depth) {
        decoder.begin_batch();
        std::vector<size_t> drafting;
        for (size_t i = 0; i < requests.size(); ++i) {
            const auto [sequence, pending, count] = requests[i];
            if (depth >= count) continue;
            // Past the first token there is no target row yet, and the head's own stands in for it.
            rows[i] = depth == 0 ? decoder.add(sequence, lengths[sequence], pending, true, carried[sequence])
                                 : decoder.add(sequence, lengths[sequence] + depth, drafts[i].back(), true,
                                               decoder.hidden(rows[i]));
            drafting.push_back(i);
        }
        if (drafting.empty() || decoder.run() != Outcome::done) break;
        for (const size_t i : drafting) {
            const std::span<const float> logits = decoder.logits(rows[i]);
            drafts[i].push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
        }
    }
    for (const DraftRequest& request : requests) decoder.trim(request.sequence, lengths[request.sequence]);
    return drafts;
}

}  // namespace llama_actors
