// Puts our CPU kernels, for attention and for linear layers, in place of ggml's in one context's graphs.
//
// llama.cpp has no call for that. But its eval callback sees each node just before it runs, and can turn it
// into a custom op. The callback is meant for watching, so `checked_kernels` first makes sure that this
// works.
#pragma once

#include <ggml.h>

#include <deque>

#include "kernels/team.hpp"

namespace llama_actors {

// How many nodes our kernels have computed.
struct NodeCounts {
    uint64_t attention = 0, linear = 0;
};

class OwnKernels {
public:
    OwnKernels(kernels::KernelSet set, int threads);

    // An eval callback, whose user data is an OwnKernels. What the kernels cannot do stays with ggml.
    static bool visit(ggml_tensor* node, bool ask, void* self);

    NodeCounts counts() const { return counts_; }

private:
    // A custom op has no room for these among its own parameters.
    struct Variant {
        OwnKernels* owner;
        float scale, softcap;

        bool operator==(const Variant&) const = default;
    };

    void take_attention(ggml_tensor* node);
    static void attend(ggml_tensor* node, int thread, int threads, void* variant);
    static void multiply(ggml_tensor* node, int thread, int threads, void* self);

    kernels::Team team_;
    bool takes_linear_;
    std::deque<Variant> variants_;
    NodeCounts counts_;
};

// The fastest set for this CPU. Throws NativeError if there is none, or if `check` does.
kernels::KernelSet checked_kernels();
// Throws NativeError unless the kernels really run in place of ggml's, and agree with them.
void check(kernels::KernelSet set);

}  // namespace llama_actors
