// A probe calls llama.cpp directly, without our work-arounds. It first runs a control, which must come
// out right, so that a broken probe is not mistaken for a defect. Its last line is "VERDICT: evidence".
#pragma once

#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <vector>

using Tokens = std::vector<llama_token>;
using Values = std::vector<float>;

inline void require(bool condition, const char* failure) {
    if (condition) return;
    printf("unknown: %s\n", failure);
    exit(0);
}

inline const char* verdict(bool stands) { return stands ? "stands" : "gone"; }

inline llama_model* load(const char* path, bool vocabulary_only = false) {
    llama_backend_init();
    llama_model_params parameters = llama_model_default_params();
    parameters.vocab_only = vocabulary_only;
    parameters.n_gpu_layers = 0;
    llama_model* model = llama_model_load_from_file(path, parameters);
    require(model, "the model did not load");
    return model;
}

inline Tokens tokenize(const llama_model* model, const char* text) {
    const int size = static_cast<int>(strlen(text));
    Tokens tokens(3 * size + 1);
    const int count = llama_tokenize(llama_model_get_vocab(model), text, size, tokens.data(),
                                     static_cast<int>(tokens.size()), false, false);
    require(count >= 0, "a text was not tokenized");
    tokens.resize(count);
    return tokens;
}

// The models are F32, so batch shapes move values by far less than this, and a wrong state by far more.
constexpr float tolerance = 0.05f;

inline float distance(const Values& a, const Values& b) {
    float largest = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        const float gap = fabsf(a[i] - b[i]);
        largest = isnan(gap) ? INFINITY : fmaxf(largest, gap);
    }
    return largest;
}
