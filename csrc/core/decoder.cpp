#include "core/decoder.hpp"

#include "core/checks.hpp"
#include "core/library.hpp"

namespace llama_actors {
namespace {

llama_state_seq_flags flags(Extent extent) {
    return extent == Extent::partial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : LLAMA_STATE_SEQ_FLAGS_NONE;
}

}  // namespace

Decoder::Decoder(std::shared_ptr<Model> model, const llama_context_params& parameters, bool own_kernels)
    : Runner(std::move(model), parameters, own_kernels) {
    if (!llama_get_memory(get())) throw NativeError("this model does not generate text");
}

std::span<const float> Decoder::logits(int row) const {
    const float* values = llama_get_logits_ith(get(), row);
    if (!values) throw NativeError("the model gave no logits");
    return {values, static_cast<size_t>(model().vocabulary_size())};
}

std::span<const float> Decoder::hidden(int row) const {
    const float* values = llama_get_embeddings_nextn_ith(get(), row);
    if (!values) throw NativeError("the model gave no hidden state");
    return {values, static_cast<size_t>(llama_model_n_embd_out(model().get()))};
}

void Decoder::trim(int sequence, int length) {
    if (!llama_memory_seq_rm(llama_get_memory(get()), sequence, length, -1)) {
        throw NativeError("llama.cpp cannot cut the sequence back to " + std::to_string(length) + " tokens");
    }
}

void Decoder::share(int source, int target, int start, int end) {
    llama_memory_seq_cp(llama_get_memory(get()), source, target, start, end);
}

void Decoder::unshare(int source, int target) { restore(target, Extent::partial, checkpoint(source)); }

std::string Decoder::checkpoint(int sequence) const {
    const State::Section section = save(sequence, Extent::partial);
    std::string bytes(section.size, '\0');
    section.write(reinterpret_cast<uint8_t*>(bytes.data()));
    return bytes;
}

int Decoder::next_position(int sequence) const {
    return llama_memory_seq_pos_max(llama_get_memory(get()), sequence) + 1;
}

int Decoder::first_position(int sequence) const {
    return llama_memory_seq_pos_min(llama_get_memory(get()), sequence);
}

State::Section Decoder::save(int sequence, Extent extent) const {
    const size_t size = llama_state_seq_get_size_ext(get(), sequence, flags(extent));
    return {size, [this, size, sequence, extent](uint8_t* out) {
                const ErrorCapture errors;
                if (llama_state_seq_get_data_ext(get(), out, size, sequence, flags(extent)) != size) {
                    errors.fail("llama.cpp cannot save the sequence");
                }
            }};
}

void Decoder::restore(int sequence, Extent extent, std::string_view bytes) {
    const ErrorCapture errors;
    const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
    if (!llama_state_seq_set_data_ext(get(), data, bytes.size(), sequence, flags(extent))) {
        errors.fail("llama.cpp cannot restore the sequence");
    }
}

}  // namespace llama_actors
