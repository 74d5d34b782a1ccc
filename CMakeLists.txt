cmake_minimum_required(VERSION 3.21...3.31)
project(llama_actors LANGUAGES C CXX)

option(LLAMA_ACTORS_WERROR "Treat compiler warnings as errors" OFF)
option(LLAMA_ACTORS_SANITIZE "Build with AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # The work is in llama.cpp; this would only slow the build.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(vendor/llama.cpp/llama.cmake)

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
pybind11_add_module(_native ${sources})
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE llama ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${LLAMA_ACTORS_WERROR}>:-Werror>)
file(GLOB kernels csrc/kernels/*.cpp)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")
if(LLAMA_ACTORS_SANITIZE)
  target_compile_options(_native PRIVATE -fsanitize=address -fno-omit-frame-pointer)
  target_link_options(_native PRIVATE -fsanitize=address)
endif()
bundle_llama(_native llama_actors)
