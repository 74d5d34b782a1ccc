// Counts the threads that a decode leaves behind. They are the cause of the slow-down, and need no timing.
#include <glob.h>
#include <unistd.h>

#include "sequences.hpp"

size_t threads_after_decode(Sequences& sequences, int threads) {
    llama_set_n_threads(sequences.context, threads, threads);
    sequences.from_nothing(0, 4);
    usleep(20'000);  // A thread that was joined is listed for a moment longer.
    glob_t listed;
    require(glob("/proc/self/task/*", 0, nullptr, &listed) == 0, "this system does not list threads");
    return listed.gl_pathc;
}

int main(int, char** paths) {
    Sequences sequences(load(paths[1]));
    const size_t alone = threads_after_decode(sequences, 1);
    require(threads_after_decode(sequences, 1) == alone, "threads come and go even without a team");
    const size_t left = threads_after_decode(sequences, 2) - alone;
    printf("%s: a decode on 2 threads left %zu behind\n", verdict(left > 0), left);
}
