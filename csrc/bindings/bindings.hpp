#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <string_view>
#include <thread>

namespace llama_actors {

namespace py = pybind11;

// Releases the GIL. Python ends a daemon thread that asks for it back during shutdown by unwinding its
// stack, which C++ would turn into an abort; such a thread sleeps here until the process ends instead.
class Unlocked {
public:
    Unlocked() : state_(PyEval_SaveThread()) {}
    ~Unlocked() {
        try {
            PyEval_RestoreThread(state_);
        } catch (...) {
            for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
        }
    }
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;

private:
    PyThreadState* state_;
};

using WithoutGil = py::call_guard<Unlocked>;

template <typename Work>
auto without_gil(Work work) {
    const Unlocked unlocked;
    return work();
}

// Files are free to hold bytes that are not UTF-8.
inline py::str lenient_text(std::string_view bytes) {
    return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

void bind_model(py::module_& module);
void bind_context(py::module_& module);
void bind_embedder(py::module_& module);
void bind_projector(py::module_& module);

}  // namespace llama_actors
