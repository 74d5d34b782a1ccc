// Cutting, copying, saving and restoring a Context's sequences. One that fails is left empty.
#include <algorithm>
#include <cstring>

#include "core/context.hpp"

namespace llama_actors {
namespace {

// The shape is the length, and then three numbers for each tile.
enum Part { shape_part, target_part, drafter_part, carried_part, part_count };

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

void Context::cut(int sequence, int length) {
    target_->trim(sequence, position(sequence, length));
    if (drafter_) drafter_->cut(sequence, length, /*keeps_carried=*/length == lengths_[sequence]);
    lengths_[sequence] = length;
    tiles_[sequence].cut(length);
}

// Gives `target` the tokens of `source` from `start` to `end`, and so that length.
void Context::share(int source, int target, int start, int end) {
    const bool to_last = end == lengths_[source];
    target_->share(source, target, position(source, start), to_last ? -1 : position(source, end));
    if (drafter_) drafter_->share(source, target, start, to_last ? -1 : end);
    lengths_[target] = end;
    tiles_[target] = tiles_[source];
    tiles_[target].cut(end);
}

void Context::rewind(int sequence, int length, std::optional<std::string_view> checkpoint) {
    const Call call(*this, {sequence});
    require_range("length", length, 0, lengths_[sequence]);
    if (length == 0) return clear(sequence);
    if (length == lengths_[sequence]) return;
    require(rewinds_ || checkpoint, "this model needs a checkpoint to go back");
    try {
        if (checkpoint) {
            load(sequence, Extent::partial, *checkpoint);
            if (lengths_[sequence] != length) throw NativeError("the checkpoint is from another position");
        }
        cut(sequence, length);
    } catch (const NativeError&) {
        clear(sequence);
        throw;
    }
}

void Context::copy(int source, int target) {
    const Call call(*this, {source, target});
    clear(target);
    if (lengths_[source] == 0) return;
    try {
        share(source, target, 0, lengths_[source]);
        if (rewinds_) return;
        target_->unshare(source, target);
        if (drafter_) drafter_->unshare(source, target);
    } catch (const NativeError&) {
        clear(target);
        throw;
    }
}

State Context::save(int sequence, int start, std::optional<int> end) {
    const Call call(*this, {sequence});
    const int length = lengths_[sequence], stop = end.value_or(length);
    if (start == 0 && stop == length) return dump(sequence, Extent::whole);
    require(rewinds_, "only plain attention can be saved in segments");
    require_range("end", stop, 1, length);
    require_range("start", start, 0, stop - 1);
    const Spare spare(*this);
    share(sequence, spare.sequence, start, stop);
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
    if (drafter_) std::ranges::copy(drafter_->save(sequence, extent), sections.begin() + drafter_part);
    return State(sections, fingerprint_ + static_cast<int>(extent));
}

void Context::restore(int sequence, std::string_view state, int keep) {
    const Call call(*this, {sequence});
    require_range("keep", keep, 0, rewinds_ ? lengths_[sequence] : 0);
    const int kept_positions = position(sequence, keep);
    const auto load_segment = [&](int into) {
        load(into, Extent::whole, state);
        if (rewinds_ && (target_->first_position(into) > kept_positions || lengths_[into] < keep)) {
            throw NativeError("the saved state does not go on from token " + std::to_string(keep));
        }
    };
    try {
        if (keep == 0) {
            clear(sequence);
            return load_segment(sequence);
        }
        cut(sequence, keep);
        const Spare spare(*this);
        load_segment(spare.sequence);
        share(spare.sequence, sequence, keep, lengths_[spare.sequence]);
    } catch (const NativeError&) {
        clear(sequence);
        throw;
    }
}

void Context::load(int sequence, Extent extent, std::string_view state) {
    const auto sections = State::open(state, fingerprint_ + static_cast<int>(extent), part_count);
    std::vector<int> shape(1 + sections[shape_part].size() / sizeof(TileMap::Entry) * 3);
    if (sections[shape_part].size() != shape.size() * sizeof(int))
        throw NativeError("the saved state has another shape");
    std::memcpy(shape.data(), sections[shape_part].data(), sections[shape_part].size());
    lengths_[sequence] = shape[0];
    tiles_[sequence] = {};
    for (size_t i = 1; i < shape.size(); i += 3)
        tiles_[sequence].entries.push_back({shape[i], shape[i + 1], shape[i + 2]});
    target_->restore(sequence, extent, sections[target_part]);
    if (drafter_) drafter_->restore(sequence, extent, sections[drafter_part], sections[carried_part]);
}

}  // namespace llama_actors
