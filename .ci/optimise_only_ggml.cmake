# Read after each project() of llama.cpp. The tests spend their time in ggml, and the build in the rest.
if(PROJECT_NAME STREQUAL "ggml")
    set(CMAKE_CXX_FLAGS_RELEASE "-O3 -DNDEBUG")
else()
    set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
endif()
