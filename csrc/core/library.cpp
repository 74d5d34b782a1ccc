#include "core/library.hpp"

#include <dlfcn.h>
#include <llama.h>

#include <mutex>

#include "core/backends.hpp"
#include "core/checks.hpp"

namespace llama_actors {
namespace {

constexpr size_t max_waiting_lines = 4096;

struct Log {
    std::mutex mutex;
    std::vector<std::pair<std::string, std::string>> lines;
};

// Never destroyed: a thread may still log while the process exits.
Log& waiting() {
    static Log& log = *new Log;
    return log;
}

thread_local ErrorCapture* current_capture = nullptr;
thread_local LogCapture* current_log = nullptr;

}  // namespace

void receive_log(ggml_log_level level, const char* text, void*) {
    if (level != GGML_LOG_LEVEL_INFO && level != GGML_LOG_LEVEL_WARN && level != GGML_LOG_LEVEL_ERROR) return;
    std::string line = text;
    line.erase(line.find_last_not_of(" \n") + 1);
    if (line.empty()) return;
    if (current_log) current_log->lines.push_back(line);
    if (level == GGML_LOG_LEVEL_ERROR && current_capture && !current_capture->record(line)) return;

    const char* name = level == GGML_LOG_LEVEL_ERROR  ? "error"
                       : level == GGML_LOG_LEVEL_WARN ? "warning"
                                                      : "debug";
    const std::lock_guard lock(waiting().mutex);
    if (waiting().lines.size() < max_waiting_lines) waiting().lines.emplace_back(name, std::move(line));
}

void initialize_library() {
    // Not std::call_once, which hangs on some platforms when it is called again after an exception.
    [[maybe_unused]] static const bool done = [] {
        llama_log_set(receive_log, nullptr);
        load_bundled_backends();
        // With no backend at all, llama_backend_init() would load whatever the current folder holds.
        if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU))
            throw NativeError("no CPU backend in " + bundle_folder().string() +
                              " runs on this machine; install llama-actors again, from source");
        llama_backend_init();
        return true;
    }();
}

void release_compute_threads() {
    // Looked up, because llama.cpp may be built without OpenMP. Other runtimes would pause every thread.
    static const auto pause =
        dlsym(RTLD_DEFAULT, "__kmpc_fork_call")
            ? nullptr
            : reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
    constexpr int omp_pause_soft = 1;
    if (pause) pause(omp_pause_soft);
}

std::vector<std::pair<std::string, std::string>> drain_log() {
    const std::lock_guard lock(waiting().mutex);
    return std::exchange(waiting().lines, {});
}

ErrorCapture::ErrorCapture(const std::atomic<bool>* expected)
    : expected_(expected), outer_(std::exchange(current_capture, this)) {}

ErrorCapture::~ErrorCapture() { current_capture = outer_; }

bool ErrorCapture::record(const std::string& line) {
    if (expected_ && expected_->load()) return false;
    if (first_error_.empty()) first_error_ = line;  // The later ones only pass it up the stack.
    return true;
}

void ErrorCapture::fail(const std::string& what) const {
    throw NativeError(first_error_.empty() ? what : what + ": " + first_error_);
}

LogCapture::LogCapture() : outer_(std::exchange(current_log, this)) {}

LogCapture::~LogCapture() { current_log = outer_; }

}  // namespace llama_actors
