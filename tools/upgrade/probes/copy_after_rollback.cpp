// Copies a sequence with seq_cp alone, and checks what the copy computes next.
#include "sequences.hpp"

float error_of_copy(Sequences& sequences, int taken_back) {
    const int prompt = 6, decoded = prompt + 1 + Sequences::drafts, kept = decoded - taken_back;
    const Values expected = sequences.from_nothing(0, kept + 1);
    sequences.from_nothing(0, prompt);
    sequences.feed(0, 0, prompt, decoded);
    require(!taken_back || llama_memory_seq_rm(sequences.memory, 0, kept, -1), "the roll-back was refused");
    llama_memory_seq_cp(sequences.memory, 0, 1, 0, -1);
    return distance(sequences.feed(1, 0, kept, kept + 1), expected);
}

int main(int, char** paths) {
    Sequences sequences(load(paths[1]));
    require(error_of_copy(sequences, 0) < tolerance, "a copy is wrong even without a roll-back");
    const float error = error_of_copy(sequences, 2);
    printf("%s: the copy's logits are off by %.2f\n", verdict(error >= tolerance), error);
}
