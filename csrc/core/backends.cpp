#include "core/backends.hpp"

#include <dlfcn.h>
#include <ggml-backend.h>

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/checks.hpp"

namespace llama_actors {
namespace {

// bundle.py names the modules: libactors-backend-rpc.so, libactors-backend-cpu-haswell.so.
constexpr std::string_view module_prefix = "libactors-backend-";

// How well a module suits this machine, in its own opinion. 0 means that it cannot run here.
int score(const std::filesystem::path& module) {
    void* const handle = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle) return 0;
    const auto ask = reinterpret_cast<int (*)()>(dlsym(handle, "ggml_backend_score"));
    const int answer = ask ? ask() : 1;
    dlclose(handle);
    return answer;
}

// Where none can run this is the first, so that ggml tries it and logs what is wrong.
std::filesystem::path best(const std::vector<std::filesystem::path>& variants) {
    if (variants.size() == 1) return variants.front();  // A GPU's module is too slow to load twice.
    std::vector<int> scores;
    for (const auto& variant : variants) scores.push_back(score(variant));
    return variants[std::max_element(scores.begin(), scores.end()) - scores.begin()];
}

}  // namespace

std::filesystem::path bundle_folder() {
    Dl_info library;
    if (!dladdr(reinterpret_cast<void*>(&ggml_backend_load), &library))
        throw NativeError("cannot find the file that ggml was loaded from");
    return std::filesystem::path(library.dli_fname).parent_path();
}

void load_bundled_backends() {
    std::map<std::string, std::vector<std::filesystem::path>> backends;
    for (const auto& entry : std::filesystem::directory_iterator(bundle_folder())) {
        std::string name = entry.path().stem();
        if (!name.starts_with(module_prefix)) continue;
        name.erase(0, module_prefix.size());
        backends[name.substr(0, name.find('-'))].push_back(entry.path());
    }
    for (const auto& [name, variants] : backends) ggml_backend_load(best(variants).c_str());
}

}  // namespace llama_actors
