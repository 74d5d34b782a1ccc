// The floor: each workload as the plainest fast loop over llama.cpp, with nothing to schedule, stream or
// cancel. It knows the whole workload in advance, computes no token twice, and never saves any state.
//
// Usage: bare_loop generate|embed MODEL THREADS SLOTS. Requests are fields that end in NUL, on stdin:
//   generate: USERS TURNS REPLY_TOKENS, then each user's text for each turn. It prints the tokens prefilled.
//   embed:    COUNT, then the texts. It prints the number of vectors.
#include <llama.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

using Tokens = std::vector<llama_token>;

constexpr int most_rows = 512;
constexpr int most_users = 16;
constexpr int pack_tokens = 128;

std::string read_text() {
    std::string text;
    if (!std::getline(std::cin, text, '\0')) std::exit(0);
    return text;
}

int read_number() { return std::stoi(read_text()); }

Tokens tokenize(const llama_model* model, const std::string& text, bool framed) {
    Tokens tokens(text.size() + 2);
    tokens.resize(llama_tokenize(llama_model_get_vocab(model), text.data(), text.size(), tokens.data(),
                                 tokens.size(), framed, true));
    return tokens;
}

size_t common_length(const Tokens& a, const Tokens& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

struct Context {
    Context(llama_model* model, const llama_context_params& parameters)
        : native(llama_init_from_model(model, parameters)), batch(llama_batch_ext_init(native)) {}

    int add(int sequence, llama_pos position, llama_token token) {
        const int row = llama_batch_ext_add_token(batch, sequence, token);
        llama_batch_ext_set_pos(batch, row, &position);
        return row;
    }

    void process(llama_process_type type) {
        if (llama_process(native, type, batch)) throw std::runtime_error("llama.cpp refused the batch");
        llama_batch_ext_clear(batch);
    }

    llama_context* native;
    llama_batch_ext* batch;
};

// Each user has a sequence. One more holds what their prompts begin with, from request to request.
class Generator {
public:
    Generator(llama_model* model, int threads, int slots)
        : model_(model), context_(model, parameters(threads)), slots_(slots) {
        const llama_vocab* vocabulary = llama_model_get_vocab(model);
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocabulary); ++token) {
            if (llama_vocab_is_eog(vocabulary, token)) end_tokens_.push_back(token);
        }
    }

    int serve() {
        const int count = read_number(), turns = read_number(), reply_tokens = read_number();
        std::vector<std::vector<Tokens>> scripts(count);
        for (auto& script : scripts) {
            for (int turn = 0; turn < turns; ++turn) script.push_back(tokenize(model_, read_text(), false));
        }
        int prefilled = share_beginning(scripts);
        for (int turn = 0; turn < turns; ++turn) {
            for (int first = 0; first < count; first += slots_) {
                const int end = std::min(first + slots_, count);
                for (int user = first; user < end; ++user) {
                    const Tokens& text = scripts[user][turn];
                    pending_[user].insert(pending_[user].end(), text.begin(), text.end());
                    prefilled += pending_[user].size();
                }
                for (int i = 0; i < reply_tokens; ++i) step(first, end);
            }
        }
        return prefilled;
    }

private:
    static llama_context_params parameters(int threads) {
        llama_context_params parameters = llama_context_default_params();
        parameters.n_ctx = 4096;
        parameters.n_ubatch = most_rows;
        parameters.n_seq_max = parameters.n_outputs_max = most_users + 1;
        parameters.n_threads = parameters.n_threads_batch = threads;
        parameters.kv_unified = true;
        return parameters;
    }

    // Takes the common beginning off the first turns, and returns how much of it had to be computed.
    int share_beginning(std::vector<std::vector<Tokens>>& scripts) {
        Tokens common = scripts[0][0];
        common.pop_back();
        for (const auto& script : scripts) common.resize(common_length(common, script[0]));
        const int kept = common_length(common, beginning_), length = common.size();

        llama_memory_t memory = llama_get_memory(context_.native);
        llama_memory_seq_keep(memory, most_users);
        llama_memory_seq_rm(memory, most_users, kept, -1);
        for (int at = kept; at < length; ++at) context_.add(most_users, at, common[at]);
        if (kept < length) context_.process(LLAMA_PROCESS_TYPE_DECODE);
        beginning_ = common;
        for (size_t user = 0; user < scripts.size(); ++user) {
            llama_memory_seq_cp(memory, most_users, user, -1, -1);
            scripts[user][0].erase(scripts[user][0].begin(), scripts[user][0].begin() + length);
            lengths_[user] = length;
            pending_[user].clear();
        }
        return length - kept;
    }

    // Decodes what these users have pending, and leaves each one's likeliest next token pending.
    void step(int first, int end) {
        int rows[most_users];
        for (int user = first; user < end; ++user) {
            for (const llama_token token : pending_[user])
                rows[user] = context_.add(user, lengths_[user]++, token);
            llama_batch_ext_set_output_logits(context_.batch, rows[user], true);
        }
        context_.process(LLAMA_PROCESS_TYPE_DECODE);
        const int vocabulary_size = llama_vocab_n_tokens(llama_model_get_vocab(model_));
        for (int user = first; user < end; ++user) {
            float* logits = llama_get_logits_ith(context_.native, rows[user]);
            for (const llama_token token : end_tokens_) logits[token] = -INFINITY;
            pending_[user] = {
                static_cast<llama_token>(std::max_element(logits, logits + vocabulary_size) - logits)};
        }
    }

    llama_model* model_;
    Context context_;
    int slots_;
    Tokens end_tokens_, beginning_, pending_[most_users];
    int lengths_[most_users] = {};
};

// Each thread has a context of its own, and takes the next pack of texts.
class Embedder {
public:
    Embedder(llama_model* model, int threads) : model_(model) {
        llama_context_params parameters = llama_context_default_params();
        parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = most_rows;
        parameters.n_seq_max = pack_tokens;
        parameters.n_threads = parameters.n_threads_batch = 1;
        parameters.embeddings = parameters.kv_unified = true;
        for (int i = 0; i < threads; ++i) contexts_.emplace_back(model, parameters);
    }

    int serve() {
        std::vector<Tokens> texts(read_number());
        for (Tokens& tokens : texts) tokens = tokenize(model_, read_text(), true);
        const auto packs = pack(std::move(texts));
        std::atomic<size_t> next = 0, vectors = 0;
        std::vector<std::thread> threads;
        for (Context& context : contexts_) {
            threads.emplace_back([&] {
                for (size_t i; (i = next++) < packs.size();) vectors += embed(context, packs[i]).size();
            });
        }
        for (std::thread& thread : threads) thread.join();
        return vectors;
    }

private:
    // Longest first, each into the first pack that has room.
    static std::vector<std::vector<Tokens>> pack(std::vector<Tokens> texts) {
        std::ranges::sort(texts, std::greater{}, &Tokens::size);
        std::vector<std::vector<Tokens>> packs;
        std::vector<int> rooms;
        for (Tokens& tokens : texts) {
            const int size = tokens.size();
            const size_t at =
                std::ranges::find_if(rooms, [&](int room) { return room >= size; }) - rooms.begin();
            if (at == packs.size()) {
                packs.emplace_back();
                rooms.push_back(pack_tokens);
            }
            rooms[at] -= size;
            packs[at].push_back(std::move(tokens));
        }
        return packs;
    }

    std::vector<std::vector<float>> embed(Context& context, const std::vector<Tokens>& texts) const {
        for (size_t text = 0; text < texts.size(); ++text) {
            for (size_t position = 0; position < texts[text].size(); ++position) {
                llama_batch_ext_set_output_embd(context.batch,
                                                context.add(text, position, texts[text][position]), true);
            }
        }
        context.process(LLAMA_PROCESS_TYPE_ENCODE);
        std::vector<std::vector<float>> vectors;
        for (size_t text = 0; text < texts.size(); ++text) {
            const float* values = llama_get_embeddings_seq(context.native, text);
            vectors.emplace_back(values, values + llama_model_n_embd_out(model_));
        }
        return vectors;
    }

    llama_model* model_;
    std::vector<Context> contexts_;
};

void serve_forever(auto server) {
    while (true) std::cout << server.serve() << std::endl;
}

}  // namespace

int main(int, char** arguments) {
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) {
            if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
        },
        nullptr);
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(arguments[2], llama_model_default_params());
    if (!model) return 1;
    const int threads = std::stoi(arguments[3]), slots = std::stoi(arguments[4]);
    if (std::string(arguments[1]) == "embed") serve_forever(Embedder(model, threads));
    serve_forever(Generator(model, threads, slots));
}
