// Fast, non-cryptographic hashing.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace llama_actors {

// SplitMix64's step: a bijection whose outputs look independent.
constexpr uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
}

inline uint64_t hash(std::string_view bytes, uint64_t seed = 0) {
    uint64_t lanes[8] = {}, words[8];  // Independent lanes keep the multiplier busy.
    seed = mix(seed ^ bytes.size());
    for (; bytes.size() >= sizeof words; bytes.remove_prefix(sizeof words)) {
        std::memcpy(words, bytes.data(), sizeof words);
        for (int i = 0; i < 8; ++i) lanes[i] = mix(lanes[i] ^ words[i]);
    }
    for (const uint64_t lane : lanes) seed = mix(seed ^ lane);
    for (const unsigned char byte : bytes) seed = mix(seed ^ byte);
    return seed;
}

}  // namespace llama_actors
