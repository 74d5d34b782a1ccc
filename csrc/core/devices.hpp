// What llama.cpp can compute on: this machine's devices, and those that its RPC backend reaches.
#pragma once

#include <ggml-backend.h>

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace llama_actors {

struct Device {
    std::string name;
    std::string description;
    std::string kind;  // cpu, accelerator, gpu, integrated or remote.
    std::string backend;
    std::string address;  // On the bus, if known. Two backends may drive one card.
    size_t free_bytes;
    size_t total_bytes;
};

// Asking a GPU for its memory can itself take some, so `supports_gpu` does not.
std::vector<Device> devices();
bool supports_gpu();
std::vector<ggml_backend_dev_t> devices_named(const std::vector<std::string>& names);

// For each backend, what it was compiled to use.
std::map<std::string, std::map<std::string, std::string>> backend_features();

// Nothing, if this build has no RPC backend.
std::optional<std::array<int, 3>> rpc_version();

// Adds a server's devices to this whole process, and stays its client for good. It has no time limit,
// and from then on llama.cpp aborts if it loses the server.
void add_rpc_server(const std::string& endpoint);

// Serves one client at a time, and ends only by throwing.
[[noreturn]] void serve_rpc(const std::string& endpoint, const std::vector<std::string>& names, int threads);

}  // namespace llama_actors
