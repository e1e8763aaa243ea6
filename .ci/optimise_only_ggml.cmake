# Read after each project() of llama.cpp. The tests spend their time in ggml, and the build in the rest.
if(PROJECT_NAME STREQUAL "ggml")
    set(CMAKE_CXX_FLAGS_RELEASE "-O3 -DNDEBUG")
else()
    set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
    # Unoptimised, the first is slow to fill its tensors, and the second prints a warning.
    foreach(target test-backend-ops llama-bench-impl)
        add_compile_options($<$<STREQUAL:$<TARGET_PROPERTY:NAME>,${target}>:-O1>)
    endforeach()
endif()
