// Encodes a pair of texts with a BERT, and with two others that each differ in one segment's embedding.
#include "probe.hpp"

Values encode_pair(const char* path) {
    llama_model* model = load(path);
    llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = 32;
    parameters.n_threads = parameters.n_threads_batch = 1;
    parameters.embeddings = true;
    parameters.pooling_type = LLAMA_POOLING_TYPE_MEAN;
    llama_context* context = llama_init_from_model(model, parameters);
    require(context, "no context was made");

    const llama_vocab* vocabulary = llama_model_get_vocab(model);
    const llama_token start = llama_vocab_bos(vocabulary), separator = llama_vocab_sep(vocabulary);
    const llama_token word = llama_vocab_n_tokens(vocabulary) - 1;
    llama_batch_ext* batch = llama_batch_ext_init(context);
    int position = 0;
    for (const llama_token token : {start, word, separator, word, separator}) {
        const int row = llama_batch_ext_add_token(batch, 0, token);
        require(row >= 0 && llama_batch_ext_set_pos(batch, row, &position) &&
                    llama_batch_ext_set_output_embd(batch, row, true),
                "a row was refused");
        ++position;
    }
    require(llama_process(context, LLAMA_PROCESS_TYPE_ENCODE, batch) == 0, "the pair was not encoded");
    const float* values = llama_get_embeddings_seq(context, 0);
    require(values, "there is no pooled result");
    return {values, values + llama_model_n_embd_out(model)};
}

int main(int, char** paths) {
    const Values original = encode_pair(paths[1]);
    require(distance(original, encode_pair(paths[2])) >= tolerance, "even the first segment has no effect");
    const float effect = distance(original, encode_pair(paths[3]));
    printf("%s: the second segment's embedding moves the result by %.2f\n", verdict(effect < tolerance),
           effect);
}
