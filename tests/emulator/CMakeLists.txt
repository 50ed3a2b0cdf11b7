# One library plays both the driver and NVRTC. It switches stacks, which sanitizers and hardening would reject.
find_program(EMULATOR_COMPILER NAMES c++ g++ clang++)
add_library(emulator SHARED block.c driver.c nvrtc.c scratch.c)
target_include_directories(emulator PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(emulator PRIVATE _GNU_SOURCE EMULATOR_COMPILER="${EMULATOR_COMPILER}"
                                            EMULATOR_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(emulator PRIVATE -Wno-unused-parameter -fno-sanitize=all -U_FORTIFY_SOURCE)
target_link_libraries(emulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
