// Gives the check that runs at load a right kernel, and then ones that each misread one thing.
#include <ggml-backend.h>

#include <cstdio>

#include "core/checks.hpp"
#include "core/own_kernels.hpp"

using namespace llama_actors;
using namespace kernels;

const KernelSet right = usable().front();

template <auto spoil>
KernelSet attending_with(const char* name) {
    const auto attend = [](const Attention& given, const Task& task, Partial partial) {
        Attention problem = given;
        spoil(problem);
        right.attend(problem, task, partial);
    };
    return {name, attend, right.linear, false};
}

void with_one_row(const Linear& given, int first_token, int tokens, int first_output, int outputs) {
    Linear problem = given;
    problem.row_stride = 0;
    right.linear(problem, first_token, tokens, first_output, outputs);
}

int main() {
    ggml_backend_load_all();
    for (const KernelSet& set : {attending_with<[](Attention&) {}>("right"),
                                 attending_with<[](Attention& p) { p.scale *= 1.1f; }>("scale"),
                                 attending_with<[](Attention& p) { p.softcap = 0; }>("softcap"),
                                 attending_with<[](Attention& p) { p.cells = {}; }>("cells"),
                                 attending_with<[](Attention& p) { p.mask.row_stride = 0; }>("mask"),
                                 attending_with<[](Attention& p) { p.keys.head_stride = 0; }>("heads"),
                                 attending_with<[](Attention& p) { p.values.slice_stride = 0; }>("slices"),
                                 KernelSet{"weights", right.attend, with_one_row, true}}) {
        try {
            check(set);
            std::printf("%s passes\n", set.name);
        } catch (const NativeError& error) {
            std::printf("%s\n", error.what());
        }
    }
}
