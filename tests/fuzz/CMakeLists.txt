# Every build compiles the target. Only `make fuzz`, whose flags instrument the library, links it to libFuzzer.
add_library(fuzz_target OBJECT damage.c decode.c target.c)
target_link_libraries(fuzz_target PUBLIC test_support)

if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
    add_executable(fuzz_conv)
    target_link_libraries(fuzz_conv PRIVATE fuzz_target test_support)
    target_link_options(fuzz_conv PRIVATE -fsanitize=fuzzer)
endif()
