// Turns pictures into tiles for one model, through libmtmd. Any thread may use it.
#pragma once

#include <optional>

#include "core/model.hpp"
#include "core/own_kernels.hpp"
#include "core/tile.hpp"

struct mtmd_context;
struct mtmd_input_chunks;

namespace llama_actors {

// A picture that has been scaled and cut up, but not yet encoded.
struct Picture {
    std::shared_ptr<mtmd_input_chunks> chunks;
};

class Projector {
public:
    // Without a `device` it computes on the CPU.
    Projector(std::shared_ptr<Model> model, const std::string& path, const std::string& device, int threads,
              bool own_kernels, LoadMonitor& monitor);

    bool causal() const;
    uint64_t pulse() const { return pulse_; }  // It rises as the work goes on.

    // The tokens that stand for any picture of this size. Each row of the first tile is -1, of the next -2...
    std::vector<Token> lay_out(int width, int height) const;
    Picture prepare(int width, int height, std::string_view rgb) const;
    // Gives nothing if it is cancelled.
    std::optional<Tile> encode(const Picture& picture, int tile, const LoadMonitor& monitor);

private:
    Picture cut_up(int width, int height, const unsigned char* rgb) const;
    static bool visit(ggml_tensor* node, bool ask, void* self);

    std::shared_ptr<Model> model_;
    std::optional<OwnKernels> kernels_;
    std::mutex encoding_;
    const LoadMonitor* monitor_ = nullptr;  // That of the tile that is being encoded.
    std::atomic<uint64_t> pulse_{0};
    std::shared_ptr<mtmd_context> context_;
};

}  // namespace llama_actors
