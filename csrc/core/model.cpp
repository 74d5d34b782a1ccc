#include "core/model.hpp"

#include <gguf.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <filesystem>

#include "core/checks.hpp"
#include "core/devices.hpp"
#include "core/library.hpp"

namespace llama_actors {
namespace {

constexpr int64_t max_text_bytes = 1 << 28;

const char* checked_path(const std::string& path) {
    require(path.find('\0') == std::string::npos, "a path cannot contain NUL");
    return path.c_str();
}

llama_split_mode split_mode(const std::string& name) {
    if (name == "none") return LLAMA_SPLIT_MODE_NONE;
    if (name == "layer") return LLAMA_SPLIT_MODE_LAYER;
    if (name == "row") return LLAMA_SPLIT_MODE_ROW;
    throw std::invalid_argument("split_mode must be none, layer or row, not " + name);
}

// Calls one of llama.cpp's snprintf-like functions.
template <typename Write>
std::string read_string(Write write) {
    std::string text(std::max(write(nullptr, 0), 0), '\0');
    write(text.data(), text.size() + 1);
    return text;
}

// Calls one of the functions that return minus the size needed when the buffer is too small.
template <typename Buffer, typename Write>
Buffer read_sized(size_t guess, Write write) {
    Buffer buffer(guess, 0);
    int size = write(buffer.data(), static_cast<int>(buffer.size()));
    if (size < 0) {
        buffer.resize(-size);
        size = write(buffer.data(), -size);
    }
    buffer.resize(size);
    return buffer;
}

// Moves a cut back to the start of any special token that lies across it.
size_t outside_special_tokens(const Model& model, std::string_view text, size_t cut) {
    constexpr int special = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED;
    constexpr size_t longest = 256;
    for (const Token token : model.tokens_with(special)) {
        const std::string_view name = llama_vocab_get_text(model.vocabulary(), token);
        if (name.size() < 2 || name.size() > longest) continue;
        const size_t from = cut - (name.size() - 1);
        const size_t at = text.substr(from, 2 * (name.size() - 1)).find(name);
        if (at != std::string_view::npos) return from + at;
    }
    return cut;
}

// Some BPE pre-tokenizers use std::regex, which recurses once for each character of a match and overflows
// the stack on a long one. No match runs on from an ASCII letter or digit into white space, so a text is
// cut wherever it goes on for too long without such a place.
std::vector<std::string_view> cut_long_runs(const Model& model, std::string_view text) {
    constexpr size_t most_characters = 4096;
    std::vector<std::string_view> parts;
    size_t start = 0, run = 0;
    for (size_t i = 1; i < text.size(); ++i) {
        if ((text[i] & 0xC0) == 0x80) continue;
        const auto previous = static_cast<unsigned char>(text[i - 1]);
        const bool word_ends =
            previous < 0x80 && std::isalnum(previous) && (text[i] == ' ' || text[i] == '\n');
        run = word_ends ? 0 : run + 1;
        if (run == most_characters) {
            const size_t cut = outside_special_tokens(model, text, i);
            parts.push_back(text.substr(start, cut - start));
            start = cut;
            run = 0;
        }
    }
    parts.push_back(text.substr(start));
    return parts;
}

}  // namespace

Model::Model(const std::string& path, const ModelParameters& parameters, LoadMonitor* monitor)
    : has_weights_(!parameters.vocabulary_only),
      dry_run_(parameters.dry_run),
      is_for_mtp_(parameters.load_mtp) {
    initialize_library();
    const auto most_devices = static_cast<int64_t>(llama_max_devices());
    require_range("the length of tensor_split", std::ssize(parameters.tensor_split), 0, most_devices);
    // llama.cpp's scheduler asserts this, and counts the CPU as one.
    require_range("the number of devices", std::ssize(parameters.devices), 0, most_devices - 1);
    require(std::ranges::all_of(parameters.tensor_split,
                                [](float share) { return std::isfinite(share) && share >= 0; }),
            "tensor_split must hold finite shares of zero or more");
    std::vector<float> shares = parameters.tensor_split;
    shares.resize(most_devices);
    std::vector<ggml_backend_dev_t> chosen = devices_named(parameters.devices);
    chosen.push_back(nullptr);

    // To strip accents llama.cpp keeps only the first letter of a Hangul syllable, and drops Indic vowels.
    const llama_model_kv_override overrides[2] = {{.tag = LLAMA_KV_OVERRIDE_TYPE_BOOL,
                                                   .key = "tokenizer.ggml.normalizer.strip_accents",
                                                   .val_bool = false},
                                                  {}};

    const llama_model_tensor_buft_override on_cpu[2] = {
        {parameters.cpu_tensors.c_str(), ggml_backend_cpu_buffer_type()}, {}};

    llama_model_params native = llama_model_default_params();
    native.kv_overrides = overrides;
    native.vocab_only = parameters.vocabulary_only;
    native.no_alloc = dry_run_;
    if (dry_run_) native.load_mode = LLAMA_LOAD_MODE_NONE;
    if (!parameters.cpu_tensors.empty()) native.tensor_buft_overrides = on_cpu;
    native.load_mtp = parameters.load_mtp;
    native.devices = chosen.data();
    native.n_gpu_layers = parameters.gpu_layers;
    native.split_mode = split_mode(parameters.split_mode);
    native.tensor_split = shares.data();
    native.progress_callback_user_data = monitor;
    native.progress_callback = [](float fraction, void* data) {
        auto* watcher = static_cast<LoadMonitor*>(data);
        if (watcher) watcher->fraction = fraction;
        return !watcher || !watcher->cancelled;
    };

    const ErrorCapture errors;
    LogCapture log;
    model_.reset(llama_model_load_from_file(checked_path(path), native));
    if (!model_) errors.fail("llama.cpp cannot load it");
    if (llama_vocab_type(vocabulary()) == LLAMA_VOCAB_TYPE_NONE) throw NativeError("it has no tokenizer");
    // Where llama.cpp has no graph for a head it skips the tensors, and an MTP context may then crash.
    const auto skipped = "unused tensor blk." + std::to_string(llama_model_n_layer(get())) + ".nextn.eh_proj";
    has_head_ = has_weights_ && parameters.load_mtp && llama_model_n_layer_nextn(get()) > 0 &&
                std::ranges::none_of(log.lines, [&](auto& line) { return line.find(skipped) != line.npos; });
}

std::string Model::description() const {
    return read_string([&](char* out, size_t size) { return llama_model_desc(get(), out, size); });
}

std::span<const int32_t> Model::target_layers() const {
    return {llama_model_target_layer_ids(get()), llama_model_target_layer_ids_n(get())};
}

std::string Model::value_of(const char* key) const {
    return read_string(
        [&](char* out, size_t size) { return llama_model_meta_val_str(get(), key, out, size); });
}

std::map<std::string, std::string> Model::metadata() const {
    std::map<std::string, std::string> values;
    for (int i = 0; i < llama_model_meta_count(get()); ++i) {
        values.emplace(read_string([&](char* out, size_t size) {
                           return llama_model_meta_key_by_index(get(), i, out, size);
                       }),
                       read_string([&](char* out, size_t size) {
                           return llama_model_meta_val_str_by_index(get(), i, out, size);
                       }));
    }
    return values;
}

std::vector<Token> Model::tokenize(std::string_view text, bool special) const {
    require_range("the bytes of a text", std::ssize(text), 0, max_text_bytes);
    const bool uses_regex = llama_vocab_type(vocabulary()) == LLAMA_VOCAB_TYPE_BPE;
    std::vector<Token> tokens;
    for (const std::string_view part : uses_regex ? cut_long_runs(*this, text) : std::vector{text}) {
        const auto more = read_sized<std::vector<Token>>(part.size() + 1, [&](Token* out, int size) {
            return llama_tokenize(vocabulary(), part.data(), static_cast<int>(part.size()), out, size, false,
                                  special);
        });
        tokens.insert(tokens.end(), more.begin(), more.end());
    }
    return tokens;
}

std::string Model::detokenize(const std::vector<Token>& tokens, bool special) const {
    require_range("the number of tokens", std::ssize(tokens), 0, max_text_bytes / 64);
    require_tokens(tokens);
    return read_sized<std::string>(tokens.size() * 8, [&](char* out, int size) {
        return llama_detokenize(vocabulary(), tokens.data(), static_cast<int>(tokens.size()), out, size,
                                false, special);
    });
}

std::string Model::piece(Token token, bool special) const {
    require_tokens({&token, 1});
    return read_sized<std::string>(15, [&](char* out, int size) {
        return llama_token_to_piece(vocabulary(), token, out, size, 0, special);
    });
}

std::vector<Token> Model::tokens_with(int attributes) const {
    std::vector<Token> tokens;
    for (Token token = 0; token < vocabulary_size(); ++token) {
        if (llama_vocab_get_attr(vocabulary(), token) & attributes) tokens.push_back(token);
    }
    return tokens;
}

std::vector<Token> Model::end_tokens() const {
    std::vector<Token> tokens;
    for (Token token = 0; token < vocabulary_size(); ++token) {
        if (llama_vocab_is_eog(vocabulary(), token)) tokens.push_back(token);
    }
    return tokens;
}

void Model::require_tokens(std::span<const Token> tokens) const {
    const int last = vocabulary_size() - 1;
    for (const Token token : tokens) require_range("a token id", token, 0, last);
}

Adapter Model::load_adapter(const std::string& path) {
    const ErrorCapture errors;
    const std::lock_guard lock(adapters_mutex_);
    llama_adapter_lora* adapter = llama_adapter_lora_init(get(), checked_path(path));
    if (!adapter) errors.fail("llama.cpp cannot load the adapter " + path);
    return Adapter(adapter, [self = shared_from_this()](llama_adapter_lora* loaded) {
        const std::lock_guard freeing(self->adapters_mutex_);
        llama_adapter_lora_free(loaded);
    });
}

static auto read_header(const std::string& path) {
    initialize_library();
    const ErrorCapture errors;
    std::unique_ptr<gguf_context, decltype(&gguf_free)> file(
        gguf_init_from_file(checked_path(path), {.no_alloc = true, .ctx = nullptr}), gguf_free);
    if (!file) errors.fail("llama.cpp cannot read it");
    return file;
}

std::map<std::string, std::string> header_values(const std::string& path) {
    const auto file = read_header(path);
    if (const int64_t last = gguf_get_n_tensors(file.get()) - 1; last >= 0) {
        const size_t start = gguf_get_data_offset(file.get()) + gguf_get_tensor_offset(file.get(), last);
        if (std::filesystem::file_size(path) < start + gguf_get_tensor_size(file.get(), last))
            throw NativeError("it ends before its tensors do");
    }
    std::map<std::string, std::string> values;
    for (int64_t i = 0; i < gguf_get_n_kv(file.get()); ++i) {
        const gguf_type type = gguf_get_kv_type(file.get(), i);
        const char* key = gguf_get_key(file.get(), i);
        if (type == GGUF_TYPE_STRING) values[key] = gguf_get_val_str(file.get(), i);
        if (type == GGUF_TYPE_BOOL) values[key] = gguf_get_val_bool(file.get(), i) ? "true" : "false";
        if (type == GGUF_TYPE_UINT32) values[key] = std::to_string(gguf_get_val_u32(file.get(), i));
    }
    return values;
}

std::map<std::string, size_t> tensor_sizes(const std::string& path) {
    const auto file = read_header(path);
    std::map<std::string, size_t> sizes;
    for (int64_t i = 0; i < gguf_get_n_tensors(file.get()); ++i)
        sizes[gguf_get_tensor_name(file.get(), i)] = gguf_get_tensor_size(file.get(), i);
    return sizes;
}

}  // namespace llama_actors
