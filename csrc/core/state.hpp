// Saved sequence state: a list of sections behind a seal, so that llama.cpp is never handed bytes
// that are truncated, altered or from another kind of context.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace llama_actors {

class State {
public:
    struct Section {
        size_t size;
        std::function<void(uint8_t*)> write;

        static Section of(const void* data, size_t size);
    };

    State(const std::vector<Section>& sections, uint64_t fingerprint);
    std::string_view bytes() const { return {reinterpret_cast<const char*>(data_.get()), size_}; }

    // Throws NativeError unless `bytes` is a State with this fingerprint and this many sections.
    static std::vector<std::string_view> open(std::string_view bytes, uint64_t fingerprint, size_t count);

private:
    size_t size_ = sizeof(uint64_t);
    std::unique_ptr<uint8_t[]> data_;
};

}  // namespace llama_actors
