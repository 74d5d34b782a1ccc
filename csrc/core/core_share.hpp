// Chooses how many threads a context computes with, so that it takes its share of the cores and no more.
//
// Its threads meet after every node. While one of them has no core the others wait, so a few threads too many
// cost most of the speed. Linux tells how long threads wait for a core. Elsewhere, the number never changes.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

namespace llama_actors {

// Of the cores that this process may use. Both are in seconds, or in seconds a second.
struct Load {
    int cores = 1;
    double idle = 0;
    double waiting = 0;  // This process's threads, for a core.
};

class ThreadLimit {
public:
    int threads(int most) const { return std::min(limit_.value_or(most), most); }

    // Every context scales by the same factor, so together they come to fit.
    void adapt(Load load, int most) {
        constexpr int patience = 25;
        const double excess = load.waiting - load.idle;
        const int now = threads(most), fitting = now * load.cores / std::max(load.cores + excess, 0.5);
        if (excess > 0.3) {
            limit_ = std::max(fitting, 1);
            calm_periods_ = 0;
        } else if (limit_ && (excess < -0.6 || ++calm_periods_ > patience)) {
            // Busy cores are tried too in the end, since a job of low priority would give them up.
            limit_ = std::max(fitting, now + 1);
            if (limit_ >= most) limit_.reset();
        }
    }

private:
    std::optional<int> limit_;
    int calm_periods_ = 0;
};

class CoreShare {
public:
    // To be called before each step.
    int threads(int most);

private:
    std::chrono::steady_clock::time_point read_at_;
    std::optional<Load> totals_;
    ThreadLimit limit_;
};

}  // namespace llama_actors
