// Three sequences in one context that can take drafts back, for the probes of recurrent memory.
#pragma once

#include "probe.hpp"

class Sequences {
public:
    static constexpr int count = 3, drafts = 3;

    explicit Sequences(llama_model* model, ggml_backend_sched_eval_callback callback = nullptr)
        : vocabulary_size_(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
        llama_context_params parameters = llama_context_default_params();
        parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = 256;
        parameters.n_seq_max = count;
        parameters.n_rs_seq = drafts;
        parameters.n_threads = parameters.n_threads_batch = 1;
        parameters.type_k = parameters.type_v = GGML_TYPE_F32;
        parameters.kv_unified = true;
        parameters.cb_eval = callback;
        context = llama_init_from_model(model, parameters);
        require(context, "no context was made");
        memory = llama_get_memory(context);
        batch_ = llama_batch_ext_init(context);
    }

    // A text has its own token for each position, so any part of it can be fed again.
    void add(int sequence, int text, int from, int to) {
        for (int position = from; position < to; ++position) {
            const llama_token token = (800 + (text * 211 + position * 37) % 900) % vocabulary_size_;
            last_row_ = llama_batch_ext_add_token(batch_, sequence, token);
            require(last_row_ >= 0 && llama_batch_ext_set_pos(batch_, last_row_, &position) &&
                        llama_batch_ext_set_output_logits(batch_, last_row_, position == to - 1),
                    "a row was refused");
        }
    }

    // Returns the logits of the last row.
    Values decode() {
        require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch_) == 0, "a decode failed");
        llama_batch_ext_clear(batch_);
        const float* logits = llama_get_logits_ith(context, last_row_);
        return {logits, logits + vocabulary_size_};
    }

    Values feed(int sequence, int text, int from, int to) {
        add(sequence, text, from, to);
        return decode();
    }

    Values from_nothing(int text, int length) {
        llama_memory_clear(memory, true);
        return feed(0, text, 0, length);
    }

    llama_context* context;
    llama_memory_t memory;

private:
    int vocabulary_size_;
    llama_batch_ext* batch_;
    int last_row_ = 0;
};
