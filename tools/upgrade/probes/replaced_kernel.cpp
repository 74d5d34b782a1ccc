// Turns attention nodes into custom ops from the eval callback, and counts how often those run. The second
// step of one token reuses the first's graph, in which they must still be.
#include "sequences.hpp"

bool replacing = false;
int calls = 0;

void count(ggml_tensor* node, int thread, int, void*) {
    if (thread) return;
    ++calls;
    memset(node->data, 0, ggml_nbytes(node));
}

bool visit(ggml_tensor* node, bool, void*) {
    if (!replacing || node->op != GGML_OP_FLASH_ATTN_EXT) return false;
    ggml_context* context = ggml_init({ggml_tensor_overhead(), nullptr, true});
    const ggml_tensor* custom =
        ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, count, 1, nullptr);
    node->op = custom->op;
    memcpy(node->op_params, custom->op_params, sizeof node->op_params);
    ggml_free(context);
    return false;
}

int main(int, char** paths) {
    llama_model* model = load(paths[1]);
    Sequences plain(model), visited(model, visit);
    require(distance(plain.feed(0, 0, 0, 4), visited.feed(0, 0, 0, 4)) == 0,
            "watching alone changes the logits");
    replacing = true;
    const float moved = distance(plain.feed(0, 0, 4, 5), visited.feed(0, 0, 4, 5));
    const int first = calls;
    visited.feed(0, 0, 5, 6);
    printf("%s: our op ran %d times in one step and %d in the next, and moved the logits by %.3g\n",
           verdict(first && calls == 2 * first && moved > tolerance), first, calls - first, moved);
}
