# llama-cpp-python forces this option on in the CMake cache, which only a normal variable overrides.
set(LLAMA_BUILD_COMMON OFF)
