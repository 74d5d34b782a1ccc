// Cutting, copying, saving and restoring a Context's sequences. One that fails is left empty.
#include <algorithm>
#include <cstring>

#include "core/context.hpp"

namespace llama_actors {
namespace {

// The shape is the length, and then three numbers for each tile.
enum Part { shape_part, target_part, head_part, carried_part, part_count };

}  // namespace

// llama.cpp saves and restores only whole sequences. So a rewindable context has one more than its callers
// see, which holds a segment for as long as this lives.
struct Context::Spare {
    explicit Spare(Context& owner) : context(owner), sequence(static_cast<int>(owner.samplers_.size())) {}
    ~Spare() { context.clear(sequence); }

    Context& context;
    int sequence;
};

int Context::position(int sequence, int index) const {
    require(!tiles_[sequence].is_inside(index), "a sequence cannot be cut inside a tile");
    return tiles_[sequence].position(index);
}

void Context::trim(int sequence, int length) {
    target_->trim(sequence, position(sequence, length));
    lengths_[sequence] = length;
    tiles_[sequence].cut(length);
}

void Context::clear(int sequence) {
    trim(sequence, 0);
    if (head_) {
        head_->decoder.trim(sequence, 0);
        std::ranges::fill(head_->carried[sequence], 0.0f);
    }
}

void Context::rewind(int sequence, int length, std::optional<std::string_view> checkpoint) {
    const Call call(*this, {sequence});
    require_range("length", length, 0, lengths_[sequence]);
    if (length == 0) return clear(sequence);
    if (length == lengths_[sequence]) return;
    require(rewindable() || checkpoint, "this model needs a checkpoint to go back");
    try {
        if (checkpoint) {
            load(sequence, Extent::partial, *checkpoint);
            if (lengths_[sequence] != length) throw NativeError("the checkpoint is from another position");
        }
        trim(sequence, length);
        if (head_) head_->decoder.trim(sequence, length);
    } catch (const NativeError&) {
        clear(sequence);
        throw;
    }
}

void Context::copy(int source, int target) {
    const Call call(*this, {source, target});
    clear(target);
    if (lengths_[source] == 0) return;
    // Sharing alone is silently wrong for recurrent memory after a roll-back, and would pin the cells
    // of a sliding window. So the copy gets that part of the state for itself.
    const auto isolate = [&](Decoder& decoder) {
        decoder.share(source, target);
        if (rewinds_) return;
        const State::Section section = decoder.save(source, Extent::partial);
        std::string bytes(section.size, '\0');
        section.write(reinterpret_cast<uint8_t*>(bytes.data()));
        decoder.restore(target, Extent::partial, bytes);
    };
    try {
        isolate(*target_);
        if (head_) {
            isolate(head_->decoder);
            head_->carried[target] = head_->carried[source];
        }
        lengths_[target] = lengths_[source];
        tiles_[target] = tiles_[source];
    } catch (const NativeError&) {
        clear(target);
        throw;
    }
}

State Context::save(int sequence, int start, std::optional<int> end) {
    const Call call(*this, {sequence});
    const int length = lengths_[sequence], stop = end.value_or(length);
    if (start == 0 && stop == length) return dump(sequence, Extent::whole);
    require(rewindable(), "only plain attention can be saved in segments");
    require_range("end", stop, 1, length);
    require_range("start", start, 0, stop - 1);
    const Spare spare(*this);
    target_->share(sequence, spare.sequence, position(sequence, start),
                   stop == length ? -1 : position(sequence, stop));
    lengths_[spare.sequence] = stop;
    tiles_[spare.sequence] = tiles_[sequence];
    tiles_[spare.sequence].cut(stop);
    return dump(spare.sequence, Extent::whole);
}

State Context::checkpoint(int sequence) {
    const Call call(*this, {sequence});
    return dump(sequence, Extent::partial);
}

State Context::dump(int sequence, Extent extent) {
    require(lengths_[sequence] > 0, "the sequence is empty");
    std::vector<State::Section> sections(part_count);
    std::vector<int> shape{lengths_[sequence]};
    for (const auto [start, end, next_position] : tiles_[sequence].entries)
        shape.insert(shape.end(), {start, end, next_position});
    sections[shape_part] = State::Section::of(shape.data(), shape.size() * sizeof(int));
    sections[target_part] = target_->save(sequence, extent);
    if (head_) {
        const std::vector<float>& carried = head_->carried[sequence];
        sections[head_part] = head_->decoder.save(sequence, extent);
        sections[carried_part] = State::Section::of(carried.data(), carried.size() * sizeof(float));
    }
    return State(sections, fingerprint_ + static_cast<int>(extent));
}

void Context::restore(int sequence, std::string_view state, int keep) {
    const Call call(*this, {sequence});
    require_range("keep", keep, 0, rewindable() ? lengths_[sequence] : 0);
    const int kept_positions = position(sequence, keep);
    const auto load_segment = [&](int into) {
        load(into, Extent::whole, state);
        if (rewindable() && (target_->first_position(into) > kept_positions || lengths_[into] < keep)) {
            throw NativeError("the saved state does not go on from token " + std::to_string(keep));
        }
    };
    try {
        if (keep == 0) {
            clear(sequence);
            return load_segment(sequence);
        }
        trim(sequence, keep);
        const Spare spare(*this);
        load_segment(spare.sequence);
        target_->share(spare.sequence, sequence, kept_positions);
        lengths_[sequence] = lengths_[spare.sequence];
        tiles_[sequence] = tiles_[spare.sequence];
    } catch (const NativeError&) {
        clear(sequence);
        throw;
    }
}

void Context::load(int sequence, Extent extent, std::string_view state) {
    const auto sections = State::open(state, fingerprint_ + static_cast<int>(extent), part_count);
    const auto read = [&](Part part, void* out, size_t size) {
        if (sections[part].size() != size) throw NativeError("the saved state has another shape");
        std::memcpy(out, sections[part].data(), size);
    };
    std::vector<int> shape(1 + sections[shape_part].size() / sizeof(TileMap::Entry) * 3);
    read(shape_part, shape.data(), shape.size() * sizeof(int));
    lengths_[sequence] = shape[0];
    tiles_[sequence] = {};
    for (size_t i = 1; i < shape.size(); i += 3)
        tiles_[sequence].entries.push_back({shape[i], shape[i + 1], shape[i + 2]});
    target_->restore(sequence, extent, sections[target_part]);
    if (head_) {
        head_->decoder.restore(sequence, extent, sections[head_part]);
        read(carried_part, head_->carried[sequence].data(), head_->carried[sequence].size() * sizeof(float));
    }
}

}  // namespace llama_actors
