#include "core/state.hpp"

#include <utility>

#include "core/checks.hpp"
#include "core/hash.hpp"

namespace llama_actors {

// Layout: the seal, then each section's size and bytes. Numbers are native 64-bit words.

State::Section State::Section::of(const void* data, size_t size) {
    return {size, [=](uint8_t* out) { std::memcpy(out, data, size); }};
}

State::State(const std::vector<Section>& sections, uint64_t fingerprint) {
    for (const Section& section : sections) size_ += sizeof(uint64_t) + section.size;
    data_.reset(new uint8_t[size_]);
    uint8_t* out = data_.get() + sizeof(uint64_t);
    for (const Section& section : sections) {
        const uint64_t size = section.size;
        std::memcpy(out, &size, sizeof size);
        if (size) section.write(out + sizeof size);
        out += sizeof size + size;
    }
    const uint64_t seal = hash(bytes().substr(sizeof seal), fingerprint);
    std::memcpy(data_.get(), &seal, sizeof seal);
}

std::vector<std::string_view> State::open(std::string_view bytes, uint64_t fingerprint, size_t count) {
    const NativeError damaged("the saved state is damaged, or is from another model or context");
    const auto take = [&](uint64_t size) {
        if (size > bytes.size()) throw damaged;
        return std::exchange(bytes, bytes.substr(size)).substr(0, size);
    };
    const auto take_word = [&] {
        uint64_t word;
        std::memcpy(&word, take(sizeof word).data(), sizeof word);
        return word;
    };
    const uint64_t seal = take_word();
    if (seal != hash(bytes, fingerprint)) throw damaged;
    std::vector<std::string_view> sections;
    while (!bytes.empty()) sections.push_back(take(take_word()));
    if (sections.size() != count) throw damaged;
    return sections;
}

}  // namespace llama_actors
