// Tokenizes long runs of one character with each model, on a stack as large as a decode thread's.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "probe.hpp"

constexpr size_t stack_bytes = 8 << 20, run_length = 200'000;

void report_overflow(int) {
    constexpr char line[] = "stands: a long run of one character overflowed the stack\n";
    _exit(write(STDOUT_FILENO, line, sizeof line - 1) < 0);
}

void* tokenize_long_runs(void* model) {
    static char spare[1 << 17];  // The handler cannot run on the stack that overflowed.
    stack_t stack{};
    stack.ss_sp = spare;
    stack.ss_size = sizeof spare;
    sigaltstack(&stack, nullptr);
    for (const char character : {'x', ' ', '-'}) {
        std::vector<char> text(run_length, character);
        text.push_back('\0');
        tokenize(static_cast<llama_model*>(model), text.data());
    }
    return nullptr;
}

int main(int count, char** paths) {
    std::vector<llama_model*> models;
    for (int i = 1; i < count; ++i) {
        models.push_back(load(paths[i], /*vocabulary_only=*/true));
        require(!tokenize(models.back(), "xxx   ---").empty(), "a short text gave no tokens");
    }

    struct sigaction action{};
    action.sa_handler = report_overflow;
    action.sa_flags = SA_ONSTACK;
    for (const int number : {SIGSEGV, SIGBUS}) sigaction(number, &action, nullptr);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    for (llama_model* model : models) {
        pthread_t thread;
        require(pthread_create(&thread, &attributes, tokenize_long_runs, model) == 0,
                "no thread was started");
        pthread_join(thread, nullptr);
    }
    printf("gone: runs of %zu characters were tokenized\n", run_length);
}
