// Decodes runs of several lengths in one batch, takes a draft back from each, and checks what comes next.
#include "sequences.hpp"

constexpr int prompt = 6;

// The largest error in any logit. A refused roll-back counts as an infinite one.
float error_after(Sequences& sequences, Sequences& reference, const std::vector<int>& lengths) {
    llama_memory_clear(sequences.memory, true);
    for (int i = 0; i < Sequences::count; ++i) sequences.feed(i, i, 0, prompt);
    for (int i = 0; i < Sequences::count; ++i) sequences.add(i, i, prompt, prompt + lengths[i]);
    sequences.decode();

    std::vector<int> drafted;
    for (int i = 0; i < Sequences::count; ++i) {
        if (lengths[i] > 1 + Sequences::drafts) continue;  // This one is a chunk of a prompt.
        if (!llama_memory_seq_rm(sequences.memory, i, prompt + lengths[i] - 1, -1)) return INFINITY;
        drafted.push_back(i);
    }
    float error = 0;
    for (const int i : drafted) {
        const int end = prompt + lengths[i];
        error = fmaxf(error, distance(sequences.feed(i, i, end - 1, end), reference.from_nothing(i, end)));
    }
    return error;
}

int main(int, char** paths) {
    llama_model* model = load(paths[1]);
    Sequences sequences(model), reference(model);
    require(error_after(sequences, reference, {4, 4, 4}) < tolerance, "even equal drafts roll back wrongly");

    int batches = 0, refused = 0, wrong = 0;
    for (const int first : {2, 4, 9}) {
        for (const int second : {2, 4, 9}) {
            for (const int third : {2, 4, 9}) {
                const float error = error_after(sequences, reference, {first, second, third});
                ++batches;
                if (error >= tolerance) ++(isinf(error) ? refused : wrong);
            }
        }
    }
    printf("%s: of %d batches, %d rolled back to a wrong state and %d refused to\n",
           verdict(wrong || refused), batches, wrong, refused);
}
