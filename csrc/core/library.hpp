// What llama.cpp keeps for the whole process: its backends and its log.
#pragma once

#include <ggml.h>

#include <atomic>
#include <string>
#include <utility>
#include <vector>

namespace llama_actors {

void initialize_library();
void receive_log(ggml_log_level level, const char* text, void*);

// Ends the OpenMP threads that compute for the calling thread; its next decode starts new ones. While a
// process has more of them than cores, even idle ones, libgomp sleeps at every barrier where it would spin,
// and that halves the speed of a stream.
void release_compute_threads();

// Takes the (level, line) pairs logged since the last call. The log is pulled, not pushed,
// because a callback that took the GIL would stall a decode.
std::vector<std::pair<std::string, std::string>> drain_log();

// llama.cpp returns null or a number, and says why only in its log. This collects the errors
// that the current thread logs while it lives.
class ErrorCapture {
public:
    // While `expected` is set, errors are only the echo of an abort that we asked for.
    explicit ErrorCapture(const std::atomic<bool>* expected = nullptr);
    ~ErrorCapture();
    ErrorCapture(const ErrorCapture&) = delete;
    ErrorCapture& operator=(const ErrorCapture&) = delete;

    // Returns whether the line is a real error.
    bool record(const std::string& line);
    [[noreturn]] void fail(const std::string& what) const;

private:
    const std::atomic<bool>* expected_;
    ErrorCapture* outer_;
    std::string first_error_;
};

// Copies the lines that the current thread logs while it lives, for facts that llama.cpp has no call for.
class LogCapture {
public:
    LogCapture();
    ~LogCapture();
    LogCapture(const LogCapture&) = delete;
    LogCapture& operator=(const LogCapture&) = delete;

    std::vector<std::string> lines;

private:
    LogCapture* outer_;
};

}  // namespace llama_actors
