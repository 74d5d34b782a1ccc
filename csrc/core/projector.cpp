#include "core/projector.hpp"

#include <mtmd.h>

#include "core/checks.hpp"
#include "core/library.hpp"

namespace llama_actors {
namespace {

constexpr int max_side = 1 << 15;

std::vector<const mtmd_input_chunk*> chunks_of(const Picture& picture) {
    std::vector<const mtmd_input_chunk*> chunks(mtmd_input_chunks_size(picture.chunks.get()));
    for (size_t i = 0; i < chunks.size(); ++i) chunks[i] = mtmd_input_chunks_get(picture.chunks.get(), i);
    return chunks;
}

bool is_text(const mtmd_input_chunk* chunk) {
    return mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT;
}

}  // namespace

Projector::Projector(std::shared_ptr<Model> model, const std::string& path, const std::string& device,
                     int threads, bool own_kernels, LoadMonitor& monitor)
    : model_(std::move(model)) {
    require(model_ && model_->has_weights(), "a projector needs a model with weights");
    require(path.find('\0') == path.npos, "a path cannot hold a null byte");
    require_range("threads", threads, 1, GGML_MAX_N_THREADS);
    mtmd_log_set(receive_log, nullptr);
    if (own_kernels) kernels_.emplace(checked_kernels(), threads);

    mtmd_context_params parameters = mtmd_context_params_default();
    parameters.device = device.empty() ? nullptr : ggml_backend_dev_by_name(device.c_str());
    parameters.use_gpu = parameters.device != nullptr;
    parameters.warmup = parameters.use_gpu;  // So that a GPU with too little room fails now.
    parameters.print_timings = false;
    parameters.n_threads = threads;
    parameters.cb_eval = visit;
    parameters.cb_eval_user_data = this;
    parameters.progress_callback = [](float, void* data) {
        return !static_cast<LoadMonitor*>(data)->cancelled;
    };
    parameters.progress_callback_user_data = &monitor;
    const ErrorCapture errors;
    mtmd_context* context = mtmd_init_from_file(path.c_str(), model_->get(), parameters);
    if (!context) errors.fail("llama.cpp cannot load it for this model");
    context_.reset(context, mtmd_free);
    if (!mtmd_support_vision(context)) throw NativeError("it takes no images");
}

bool Projector::causal() const { return !mtmd_decode_use_non_causal(context_.get(), nullptr); }

std::vector<Token> Projector::lay_out(int width, int height) const {
    const Picture placeholder = cut_up(width, height, nullptr);
    std::vector<Token> tokens;
    Token tile = -1;
    for (const mtmd_input_chunk* chunk : chunks_of(placeholder)) {
        size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        if (!is_text(chunk)) {
            tokens.insert(tokens.end(), count, tile--);
            continue;
        }
        const Token* text = mtmd_input_chunk_get_tokens_text(chunk, &count);
        if (std::count(text, text + count, LLAMA_TOKEN_NULL))
            throw NativeError("it marks images with tokens that this model lacks");
        tokens.insert(tokens.end(), text, text + count);
    }
    return tokens;
}

Picture Projector::prepare(int width, int height, std::string_view rgb) const {
    require(std::ssize(rgb) == int64_t{3} * width * height, "a picture needs three bytes for each pixel");
    return cut_up(width, height, reinterpret_cast<const unsigned char*>(rgb.data()));
}

Picture Projector::cut_up(int width, int height, const unsigned char* rgb) const {
    require_range("the width", width, 1, max_side);
    require_range("the height", height, 1, max_side);
    const std::shared_ptr<mtmd_bitmap> bitmap(mtmd_bitmap_init(width, height, rgb), mtmd_bitmap_free);
    const mtmd_input_part part{.text = nullptr, .bitmap = bitmap.get()}, *parts[] = {&part};
    const Picture picture{{mtmd_input_chunks_init(), mtmd_input_chunks_free}};
    const ErrorCapture errors;
    if (mtmd_tokenize_from_parts(context_.get(), picture.chunks.get(), parts, 1, /*add_special=*/false))
        errors.fail("llama.cpp cannot prepare the picture");
    return picture;
}

std::optional<Tile> Projector::encode(const Picture& picture, int tile, const LoadMonitor& monitor) {
    std::vector<const mtmd_input_chunk*> tiles = chunks_of(picture);
    std::erase_if(tiles, is_text);
    require_range("the tile", tile, 0, std::ssize(tiles) - 1);
    const mtmd_input_chunk* chunk = tiles[tile];

    const std::lock_guard lock(encoding_);
    if (monitor.cancelled) return std::nullopt;
    const ErrorCapture errors;
    monitor_ = &monitor;
    const int failure = mtmd_encode_chunk(context_.get(), chunk);
    monitor_ = nullptr;
    if (monitor.cancelled) return std::nullopt;
    if (failure) errors.fail("llama.cpp cannot encode the picture");

    const size_t rows = mtmd_input_chunk_get_n_tokens(chunk);
    const float* embeddings = mtmd_get_output_embd(context_.get());
    const bool on_grid = mtmd_decode_use_mrope(context_.get());
    const auto position_of = [on_grid, chunk, owner = picture](int first,
                                                               int row) -> std::array<llama_pos, 4> {
        if (!on_grid) return {first + row};
        const auto at =
            mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(chunk), first, row);
        return {llama_pos(at.t), llama_pos(at.y), llama_pos(at.x), llama_pos(at.z)};
    };
    return Tile{.rows = static_cast<int>(rows),
                .positions = mtmd_input_chunk_get_n_pos(chunk),
                .causal = causal(),
                .embeddings = {embeddings, embeddings + rows * llama_model_n_embd_inp(model_->get())},
                .position_of = position_of};
}

// libmtmd has no abort callback. But a graph stops after a node that this has asked to see, and then refuses.
bool Projector::visit(ggml_tensor* node, bool ask, void* self) {
    auto& projector = *static_cast<Projector*>(self);
    if (ask && projector.kernels_) OwnKernels::visit(node, ask, &*projector.kernels_);
    if (ask) return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_CUSTOM;
    ++projector.pulse_;
    return !(projector.monitor_ && projector.monitor_->cancelled);
}

}  // namespace llama_actors
