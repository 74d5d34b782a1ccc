// The backends that a release build loads at run time. Other builds link theirs, and have none of these.
#pragma once

#include <filesystem>

namespace llama_actors {

// Where our copy of llama.cpp's libraries is.
std::filesystem::path bundle_folder();

// Registers the bundled backends, and of one with several variants the best that this machine can run.
// ggml's own search will not do: it knows only upstream's file names, and also loads what it finds in the
// current folder or in GGML_BACKEND_PATH, which was built for some other copy of ggml.
void load_bundled_backends();

}  // namespace llama_actors
