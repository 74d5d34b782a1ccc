# Read by llama.cpp's own build when tools/upstream.py compiles llama-server.

# Upstream can use an installed ggml, but always compiles libllama. Left without sources, that target only
# passes on the installed library. The server links to no backend by name, so any build of the pin can run it.
function(use_installed_libraries)
  find_library(installed_llama llama REQUIRED HINTS "${GGML_LIB_DIR}" NO_DEFAULT_PATH)
  file(TOUCH "${CMAKE_BINARY_DIR}/empty.cpp")
  set_target_properties(llama PROPERTIES SOURCES "${CMAKE_BINARY_DIR}/empty.cpp" OUTPUT_NAME empty)
  target_link_libraries(llama PUBLIC "${installed_llama}")
  set_target_properties(ggml::ggml PROPERTIES INTERFACE_LINK_LIBRARIES ggml::ggml-base)
endfunction()

cmake_language(DEFER CALL use_installed_libraries)
