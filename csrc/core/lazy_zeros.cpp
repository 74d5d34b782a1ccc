// Lets a KV cache take memory only as it fills.
//
// llama.cpp writes zeros over the whole cache as it makes a context. Linux looks for a library's symbols in
// the module that loaded it first, so this definition is the one that our copy of llama.cpp calls. It hands
// the pages back instead, after which they read as zeros. Where it is not called, only memory is lost.
#ifdef __linux__
#include <dlfcn.h>
#include <ggml-backend.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <memory>

namespace {

// Only the plain CPU buffer is sure to be private, anonymous memory.
bool zero_lazily(ggml_backend_buffer_t buffer) {
    if (ggml_backend_buffer_get_type(buffer) != ggml_backend_cpu_buffer_type()) return false;
    char* const start = static_cast<char*>(ggml_backend_buffer_get_base(buffer));
    const size_t size = ggml_backend_buffer_get_size(buffer), page = sysconf(_SC_PAGESIZE);
    void* pages = start;
    size_t rest = size;
    if (!start || !std::align(page, page, pages, rest)) return false;
    if (madvise(pages, rest - rest % page, MADV_DONTNEED)) return false;
    std::memset(start, 0, size - rest);
    std::memset(start + size - rest % page, 0, rest % page);
    return true;
}

}  // namespace

[[gnu::visibility("default")]] void ggml_backend_buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    static const auto clear = [] {
        Dl_info own;  // bundle.py has changed the name.
        dladdr(reinterpret_cast<void*>(&ggml_backend_buffer_clear), &own);
        return reinterpret_cast<decltype(&ggml_backend_buffer_clear)>(dlsym(RTLD_NEXT, own.dli_sname));
    }();
    if (value || !zero_lazily(buffer)) clear(buffer, value);
}
#endif
