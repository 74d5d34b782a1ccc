// An image as a model reads it: rows of embeddings in place of tokens. Large images come as several tiles.
#pragma once

#include <llama.h>

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

namespace llama_actors {

struct Tile {
    int rows;
    int positions;  // Fewer than its rows under M-RoPE, which places them on a grid.
    bool causal;    // If not, its rows see each other, and so must be decoded together.
    std::vector<float> embeddings;
    std::function<std::array<llama_pos, 4>(int first_position, int row)> position_of;
};

// The tiles in one sequence. Callers count in tokens, and llama.cpp in positions.
struct TileMap {
    struct Entry {
        int start, end, next_position;
    };

    // Of the token with this index, which must not be inside a tile.
    int position(int index) const {
        const auto after = std::ranges::upper_bound(entries, index, {}, &Entry::end);
        return after == entries.begin() ? index : after[-1].next_position + index - after[-1].end;
    }

    bool is_inside(int index) const {
        return std::ranges::any_of(entries,
                                   [&](Entry tile) { return tile.start < index && index < tile.end; });
    }

    void cut(int length) {
        std::erase_if(entries, [&](Entry tile) { return tile.start >= length; });
    }

    std::vector<Entry> entries;
};

}  // namespace llama_actors
