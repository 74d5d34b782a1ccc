// What the .ipp files need. A file includes this before it changes its target, so that the standard library's
// inline functions, which the linker shares among files, run on any CPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/kernels.hpp"

#define PRAGMA(text) _Pragma(#text)
#define UNROLLED PRAGMA(GCC unroll 16)

#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
