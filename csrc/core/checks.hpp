// llama.cpp's asserts end the process, so everything that they assume is checked here first.
#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace llama_actors {

// llama.cpp could not do what was asked. Bad arguments are std::invalid_argument instead.
struct NativeError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

inline void require_range(const char* name, int64_t value, int64_t low, int64_t high) {
    if (value < low || value > high) {
        throw std::invalid_argument(std::string(name) + " must be from " + std::to_string(low) + " to " +
                                    std::to_string(high) + ", not " + std::to_string(value));
    }
}

// Held for the length of a call. A second thread gets an error, where a mutex would hide its bug.
class Exclusive {
public:
    explicit Exclusive(std::atomic<bool>& entered) : entered_(entered) {
        if (entered_.exchange(true, std::memory_order_acquire)) {
            throw std::runtime_error("this context is in use by another thread");
        }
    }
    ~Exclusive() { entered_.store(false, std::memory_order_release); }
    Exclusive(const Exclusive&) = delete;
    Exclusive& operator=(const Exclusive&) = delete;

private:
    std::atomic<bool>& entered_;
};

}  // namespace llama_actors
