// Tokenizes pairs of syllables that differ only in a vowel, which BERT's own normalizer keeps apart.
#include "probe.hpp"

int main(int, char** paths) {
    const llama_model* model = load(paths[1], /*vocabulary_only=*/true);
    const auto merged = [&](const char* a, const char* b) {
        return tokenize(model, a) == tokenize(model, b);
    };
    require(!merged("가", "나") && !merged("का", "ना"), "the vocabulary cannot tell consonants apart");

    const bool hangul = merged("가", "고"), devanagari = merged("का", "कि");
    printf("%s: vowels are %s in Hangul and %s in Devanagari\n", verdict(hangul || devanagari),
           hangul ? "lost" : "kept", devanagari ? "lost" : "kept");
}
