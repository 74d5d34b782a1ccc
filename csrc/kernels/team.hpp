// Divides a problem among threads, and puts their results together.
#pragma once

#include <atomic>
#include <memory>

#include "kernels/kernels.hpp"

namespace llama_actors::kernels {

// Solves one problem at a time. A result depends on `threads`, but not on how many really come or when.
class Team {
public:
    Team(KernelSet set, int threads) : set_(set), threads_(threads) {}

    // Must have been called for a problem of the same shape, while no thread was at work.
    void reserve(const Attention& problem);
    // Each of `members` threads calls one of these. The output is complete when all have returned.
    void work(const Attention& problem, int member, int members);
    void work(const Linear& problem, int member, int members);

private:
    struct Plan;

    void share_out(int tasks, int member, int members, auto do_task);

    KernelSet set_;
    int threads_;
    std::atomic<int> claimed_{0}, members_done_{0};
    std::vector<std::atomic<int>> splits_done_;
    std::vector<float> partials_;
};

}  // namespace llama_actors::kernels
