#include "core/core_share.hpp"

#include <sched.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>

namespace llama_actors {
namespace {

constexpr std::chrono::milliseconds period{200};

std::optional<Load> read_totals() {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return std::nullopt;
    Load totals{.cores = CPU_COUNT(&allowed)};

    std::ifstream stat("/proc/stat");
    for (std::string line; std::getline(stat, line) && line.starts_with("cpu");) {
        int cpu;
        double idle, io_wait;  // In ticks. The first line, "cpu" alone, is the sum of the others.
        if (line[3] != ' ' &&
            std::sscanf(line.c_str(), "cpu%d %*f %*f %*f %lf %lf", &cpu, &idle, &io_wait) == 3 &&
            CPU_ISSET(cpu, &allowed)) {
            totals.idle += (idle + io_wait) / sysconf(_SC_CLK_TCK);
        }
    }
    std::error_code error;
    for (std::filesystem::directory_iterator task("/proc/self/task", error); task != end(task);
         task.increment(error)) {
        double running, waiting;  // In nanoseconds.
        if (std::ifstream(task->path() / "schedstat") >> running >> waiting) totals.waiting += waiting / 1e9;
    }
    return totals;
#else
    return std::nullopt;
#endif
}

}  // namespace

int CoreShare::threads(int most) {
    const auto now = std::chrono::steady_clock::now();
    if (most > 1 && now - read_at_ >= period) {
        const double seconds = std::chrono::duration<double>(now - std::exchange(read_at_, now)).count();
        const std::optional<Load> before = std::exchange(totals_, read_totals());
        if (before && totals_) {
            // A thread that ends takes its total with it.
            const Load load{totals_->cores, (totals_->idle - before->idle) / seconds,
                            std::max(totals_->waiting - before->waiting, 0.0) / seconds};
            limit_.adapt(load, most);
        }
    }
    return limit_.threads(most);
}

}  // namespace llama_actors
