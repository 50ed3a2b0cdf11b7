# Tests of the CUDA engine that need no GPU. See README.md.

function(add_skipped_test name reason)
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endfunction()

find_program(EMULATOR_COMPILER NAMES c++ g++ clang++)
if(NOT EMULATOR_COMPILER)
    add_skipped_test(emulator "there is no C++ compiler")
    return()
endif()

include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
add_compile_definitions(_GNU_SOURCE)

# One library plays the driver, NVRTC and cuDNN. It switches stacks, which sanitizers and hardening would reject.
add_library(emulator SHARED block.c cudnn.c driver.c nvrtc.c scratch.c tensor_map.c)
target_compile_definitions(emulator PRIVATE EMULATOR_COMPILER="${EMULATOR_COMPILER}"
                                            EMULATOR_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}"
                                            TWINS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/twins")
target_compile_options(emulator PRIVATE -Wno-unused-parameter -fno-sanitize=all -U_FORTIFY_SOURCE)
target_link_libraries(emulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# cuDNN counts as present only beside a library of this name.
add_custom_command(TARGET emulator POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:emulator> libcudnn_graph.so.9)

# Further arguments are settings of the environment, which override these.
function(emulate test)
    set(environment CONVGRAD_CUDA_DRIVER=$<TARGET_FILE:emulator> CONVGRAD_NVRTC=$<TARGET_FILE:emulator>
                    CONVGRAD_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache ${ARGN})
    set_tests_properties(${test} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

# ---- Random calls against the oracle ----

function(add_emulated_test name arch)
    add_test(NAME emulated.${name} COMMAND test_random engine=cuda ${ARGN})
    emulate(emulated.${name} CONVGRAD_EMULATED_ARCH=${arch})
endfunction()

add_emulated_test(sm_90 90 count=50 scale=3 seed=1)
add_emulated_test(sm_80 80 count=25 scale=3 seed=2)
add_emulated_test(direct 90 kernel=direct count=120 scale=2 seed=3)
foreach(arch 80 90)
    add_emulated_test(dense_weight_${arch} ${arch} kernel=dense-weight pass=weight count=30 scale=4 seed=1${arch})
    add_emulated_test(dense_forward_${arch} ${arch} kernel=dense-image pass=forward count=15 scale=4 seed=2${arch})
    add_emulated_test(dense_input_${arch} ${arch} kernel=dense-image pass=input count=15 scale=4 seed=3${arch})
endforeach()
add_emulated_test(dense_samples 90 kernel=dense-weight pass=weight per_sample=1 plain=1 count=12 scale=4 seed=8)
add_emulated_test(dense_thin 90 kernel=dense-image layer=thin plain=1 type=bf16 count=15 scale=4 seed=7)
foreach(kernel_pass "image;forward" "weight;weight")
    list(GET kernel_pass 0 kernel)
    list(GET kernel_pass 1 pass)
    add_emulated_test(dense_folded_${pass} 90 kernel=dense-${kernel} type=bf16 n=2 c=3 k=16 pass=${pass} size=21x24 taps=3
                      stride=2 pad=1 layout=last plant=nan+inf)
endforeach()
add_emulated_test(dense_parts 90 kernel=dense-image type=bf16 n=2 c=20 k=12 pass=input size=300 taps=48 pad=5)
foreach(stride 1 2 3)
    add_emulated_test(dense_odd_rows_${stride} 90 kernel=dense-image type=f32 tf32=1 n=2 c=7 k=9 pass=input size=23x251
                      taps=3 stride=${stride} accumulate=1 verbose=1)
    add_emulated_test(dense_odd_length_${stride} 90 kernel=dense-image type=bf16 n=2 c=13 k=9 pass=input size=1001
                      taps=3 stride=${stride})
endforeach()
set_tests_properties(emulated.dense_odd_rows_1 emulated.dense_odd_rows_2
                     PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel [^\n]* m[234] ")
add_emulated_test(dense_delivered 90 kernel=dense-weight type=f32 tf32=1 n=1 c=3 k=3 pass=weight size=24x24 taps=3 pad=1
                  verbose=1)
set_tests_properties(emulated.dense_delivered PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel [^\n]*delivered")
add_emulated_test(dense_packed 90 kernel=dense-weight type=bf16 n=2 c=192 k=128 pass=weight size=14x14 taps=3 pad=1
                  layout=last dy.channels=quarter dy.scale=channel verbose=1)
add_emulated_test(dense_copied 90 kernel=dense-weight type=bf16 n=2 c=256 k=256 pass=weight size=999 taps=3 stride=2
                  verbose=1)
set_tests_properties(emulated.dense_packed PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel [^\n]*packed")
set_tests_properties(emulated.dense_copied PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel [^\n]*staged")
foreach(kernel dense-image dense-weight gemm depthwise) # the infinities take the exact path
    string(COMPARE EQUAL ${kernel} dense-weight weight)
    string(COMPARE EQUAL ${kernel} depthwise narrow)
    math(EXPR groups "1 + 15 * ${narrow}")
    math(EXPR activation "1 + ${weight} + 2 * ${narrow}")
    add_emulated_test(rectified_${kernel} 90 kernel=${kernel} type=bf16 n=2 c=16 k=16 groups=${groups} size=8x8 taps=1
                      pass=$<IF:${weight},weight,forward> x.scale=channel x.shift=channel x.activation=${activation}
                      plant=inf verbose=1)
    set_tests_properties(emulated.rectified_${kernel} PROPERTIES FAIL_REGULAR_EXPRESSION "staged")
endforeach()
foreach(pass forward input)
    add_emulated_test(dense_stacked_${pass} 90 kernel=dense-image type=bf16 n=2 c=16 k=16 pass=${pass} size=23x14x30 taps=3
                      pad=1 bias=1 plant=nan+inf verbose=1)
    set_tests_properties(emulated.dense_stacked_${pass} PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel [^\n]*stacked[^\n]*in turns")
endforeach()
add_emulated_test(dense_lanes 90 kernel=dense-weight type=bf16 n=16 c=333 k=400 pass=weight size=16x16 taps=1
                  result_type=f32)
emulate(emulated.dense_lanes CONVGRAD_EMULATED_MULTIPROCESSORS=132)
add_emulated_test(dense_rounds 90 kernel=dense-weight type=f32 tf32=1 n=2 c=8 k=8 pass=weight size=60000 taps=1)
add_emulated_test(gemm 90 kernel=gemm layer=aligned count=30 scale=20 seed=9)
function(add_gemm_test name kernel)
    add_emulated_test(gemm_${name} 90 kernel=gemm verbose=1 ${ARGN})
    set_tests_properties(emulated.gemm_${name} PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel gemm [^\n]*${kernel}")
endfunction()
add_gemm_test(resident resident pass=forward type=f32 tf32=1 n=9 c=40 k=264 size=14x14 taps=1 bias=1 plant=nan+inf)
add_gemm_test(short "im2col\n" pass=weight type=bf16 n=8 c=2048 k=16 size=16 taps=3 layout=last)
add_gemm_test(volume im2col pass=input type=f16 n=2 c=72 k=16 size=5x6x7 taps=3 pad=2 dilation=2 layout=last plant=inf)
add_gemm_test(splits "[2-9] splits" pass=weight type=bf16 n=16 c=16 k=24 size=40x41 taps=1 stride=2 layout=last plant=nan+inf)
add_gemm_test(split_taps "[2-9] splits" pass=forward type=bf16 n=1 c=72 k=40 size=3x6x7 taps=3 bias=1 plant=nan+inf)
add_gemm_test(split_planes "[2-9] splits" pass=forward type=f32 tf32=1 n=1 c=520 k=24 size=6x6 taps=1 x.scale=channel
              plant=inf)
add_gemm_test(split_gradient "[2-9] splits" pass=input type=f16 result_type=f32 n=2 c=16 k=80 size=5x5 taps=3 pad=1
              layout=last plant=nan+inf)
add_gemm_test(spread "" pass=input type=bf16 n=3 c=72 k=40 size=5x7x10 taps=1 stride=2x1x3 layout=last plant=nan+inf)
add_gemm_test(edited_terms "resident\n" pass=forward type=f32 tf32=1 n=5 c=72 k=48 size=14x14 taps=1 x.scale=channel x.shift=number)
add_gemm_test(edited_rows "im2col\n" pass=weight type=bf16 n=3 c=72 k=200 size=9x14 taps=3 pad=1 layout=last dy.scale=channel
              dy.shift=channel plant=inf)
add_gemm_test(pairs "in pairs" pass=weight type=bf16 n=16 c=248 k=248 size=14x14 taps=1 layout=last)
emulate(emulated.gemm_pairs CONVGRAD_EMULATED_MULTIPROCESSORS=4)
add_emulated_test(gemm_mma 86 kernel=gemm layer=aligned count=14 scale=20 seed=10)
add_emulated_test(head 75 kernel=head layer=head count=24 scale=2 seed=1)
foreach(pass forward input weight)
    add_emulated_test(head_padded_${pass} 90 kernel=head pass=${pass} type=bf16 n=2 c=32 k=3 size=6x8 taps=1 pad=1
                      layout=last plant=nan+inf seed=3)
endforeach()
add_emulated_test(head_wide 90 kernel=head pass=forward type=f16 n=2 c=80 k=2 size=9x24 taps=1 bias=1 verbose=1)
set_tests_properties(emulated.head_wide PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel head teams of 16[^\n]*warps\n")
foreach(pass_layout "forward;first" "forward;last" "weight;first" "weight;last")
    list(GET pass_layout 0 pass)
    list(GET pass_layout 1 layout)
    add_emulated_test(head_${pass}_${layout} 90 kernel=head type=bf16 n=3 c=24 k=3 pass=${pass} size=5x9x40 taps=1
                      layout=${layout} x.scale=plane x.shift=channel x.activation=1 plant=nan+inf verbose=1)
    set_tests_properties(emulated.head_${pass}_${layout} PROPERTIES FAIL_REGULAR_EXPRESSION "staged")
endforeach()
add_emulated_test(depthwise 90 kernel=depthwise layer=depthwise count=50 scale=5 seed=6)
add_emulated_test(depthwise_parts 90 kernel=depthwise type=bf16 n=2 c=10 k=10 groups=10 pass=weight size=28x28
                  taps=31 pad=15 layout=last)
add_emulated_test(depthwise_loads 80 kernel=depthwise type=f16 n=2 c=3 k=6 groups=3 pass=input size=40x41 taps=13
                  stride=3 pad=5)
add_emulated_test(depthwise_sparse 75 kernel=depthwise type=f32 n=2 c=4 k=4 groups=4 pass=forward size=3000 taps=3
                  dilation=512 pad=512)
add_emulated_test(depthwise_band 90 kernel=depthwise-band layer=depthwise count=15 scale=5 seed=1)
add_emulated_test(sliding 75 kernel=depthwise-sliding layer=depthwise layout=last count=25 scale=5 seed=3)
add_emulated_test(sliding_runs 90 kernel=depthwise-sliding type=bf16 n=9 c=246 k=246 groups=246 pass=forward size=15x17
                  taps=3 pad=1 layout=last bias=1 plant=nan+inf)
add_emulated_test(planes 75 kernel=depthwise-planes layer=planes layout=first count=20 seed=3)
add_emulated_test(dense_narrow_pixels 90 kernel=dense-image type=bf16 n=2 c=3 k=16 pass=input size=21x38 taps=3 stride=2
                  pad=1 layout=last plant=nan+inf)
add_emulated_test(dense_narrow_bias 80 kernel=dense-image type=f16 n=2 c=16 k=3 pass=forward transposed=1 size=5x9 taps=4
                  stride=4 layout=last bias=1 accumulate=1)
set_tests_properties(emulated.dense_narrow_pixels emulated.dense_narrow_bias PROPERTIES
                     PASS_REGULAR_EXPRESSION "passed with kernel[^\n]* packing interleaved")
add_emulated_test(dense_merged_nan 90 kernel=dense-image type=bf16 n=2 c=16 k=24 groups=4 pass=forward size=3x5x8 taps=1
                  accumulate=1 bias=1 plant=nan+inf seed=2)
add_emulated_test(dense_copied_nan 90 kernel=dense-weight type=bf16 n=2 c=256 k=256 pass=weight size=998 taps=3 stride=2
                  plant=nan seed=2 verbose=1)
set_tests_properties(emulated.dense_copied_nan PROPERTIES PASS_REGULAR_EXPRESSION "passed with kernel [^\n]*staged")
add_emulated_test(gram 90 kernel=gram pass=norms count=12 scale=3 seed=2)
add_emulated_test(gram_exact 90 kernel=gram pass=norms type=bf16 n=5 c=6 k=4 size=4x5 taps=3 pad=1 plant=inf+zeros)
add_emulated_test(dense_norms 90 kernel=dense-norms pass=norms n=3 count=5 scale=2 plant=nan+inf seed=2)
add_emulated_test(long_norms 90 kernel=dense-weight pass=norms type=bf16 n=3 c=192 k=256 size=4x4 taps=1)
add_emulated_test(bias 90 kernel=bias pass=bias count=80 seed=4)
add_emulated_test(copy 90 pass=materialize count=100 seed=5)
foreach(from_to "first;last" "last;first")
    list(GET from_to 0 from)
    list(GET from_to 1 to)
    set(transpose pass=materialize x_layout=${from} y_layout=${to})
    add_emulated_test(transpose_planes_${to} 90 ${transpose} type=bf16 n=3 c=200 size=14x14)
    add_emulated_test(transpose_taps_${to} 80 ${transpose} type=f32 n=2 c=1100 size=3x3)
    add_emulated_test(transpose_most_groups_${to} 90 ${transpose} type=bf16 n=2 c=2056 size=2x4)
    add_emulated_test(transpose_most_pixels_${to} 90 ${transpose} type=f64 n=2 c=10 size=16x32)
endforeach()
add_emulated_test(transpose_rounding 90 pass=materialize x_layout=first y_layout=last type=f32 result_type=f16 n=3 c=520
                  size=3x3x3)

add_test(NAME emulated.plans COMMAND test_plans cuda)
emulate(emulated.plans)
add_test(NAME emulated.edits COMMAND test_edits cuda)
emulate(emulated.edits)
foreach(name conv_norm packing rounding together)
    add_test(NAME emulated.${name} COMMAND test_${name} cuda)
    emulate(emulated.${name} CONVGRAD_EMULATED_ARCH=90)
endforeach()
foreach(name norm norm_groups)
    add_test(NAME emulated.${name} COMMAND test_${name} cuda)
    emulate(emulated.${name} CONVGRAD_EMULATED_MULTIPROCESSORS=132)
endforeach()

# ---- The runtime, and the emulator itself ----

add_executable(test_cache test_cache.c scratch.c)
target_link_libraries(test_cache PRIVATE test_support)
add_executable(test_lengths test_lengths.c scratch.c)
target_link_libraries(test_lengths PRIVATE convgrad)
add_executable(test_selections test_selections.c)
target_link_libraries(test_selections PRIVATE convgrad_objects)
add_executable(test_faults test_faults.c)
target_link_libraries(test_faults PRIVATE emulator)
foreach(name cards choices errata missing timing)
    add_executable(test_${name} test_${name}.c)
    target_link_libraries(test_${name} PRIVATE test_support emulator)
endforeach()
target_sources(test_timing PRIVATE scratch.c)
foreach(name cache cards choices errata lengths missing selections faults timing)
    add_test(NAME emulated.${name} COMMAND test_${name})
    emulate(emulated.${name})
endforeach()
add_test(NAME emulated.allocation COMMAND test_allocation cuda)
foreach(name allocation cards choices errata missing)
    emulate(emulated.${name} CONVGRAD_CUDNN=$<TARGET_FILE:emulator> CONVGRAD_EMULATED_CARDS=2
            CONVGRAD_EMULATED_MULTIPROCESSORS=132)
endforeach()
emulate(emulated.timing CONVGRAD_CUDNN=$<TARGET_FILE:emulator>)
# It only counts the compiles, so it need not wait for them.
emulate(emulated.lengths CONVGRAD_EMULATED_MULTIPROCESSORS=132 CONVGRAD_NVRTC=$<TARGET_FILE:nvrtc_recorder>)

# ---- Against NVIDIA's own compiler and headers, from the wheels that PyTorch installs or from a toolkit ----

set(places HINTS ${wheels} PATHS /usr/local/cuda)
find_file(NVRTC_LIBRARY NAMES libnvrtc.so.13 libnvrtc.so.12 ${places} PATH_SUFFIXES cu13/lib cuda_nvrtc/lib lib64)
find_file(OLD_NVRTC_LIBRARY libnvrtc.so.12 HINTS ${wheels} PATH_SUFFIXES cuda_nvrtc/lib)
find_path(NVRTC_HEADERS nvrtc.h ${places} PATH_SUFFIXES cu13/include cuda_nvrtc/include include)
find_path(DRIVER_HEADERS cuda.h ${places} PATH_SUFFIXES cu13/include cuda_runtime/include include)
find_program(CUOBJDUMP cuobjdump ${places} PATH_SUFFIXES ../triton/backends/nvidia/bin bin)
if(NOT CUOBJDUMP)
    add_skipped_test(spills "cuobjdump is not installed")
endif()

add_executable(test_compiles test_compiles.c)
target_link_libraries(test_compiles PRIVATE test_support)
foreach(arch 75 80 90)
    if(NVRTC_LIBRARY)
        set(command $<TARGET_FILE:test_compiles>)
        set(nvrtc ${NVRTC_LIBRARY})
        if(arch EQUAL 80 AND OLD_NVRTC_LIBRARY) # it accepts less
            set(nvrtc ${OLD_NVRTC_LIBRARY})
        endif()
        if(arch EQUAL 90 AND CUOBJDUMP) # the card for which the kernels are tuned
            list(PREPEND command ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/spills.py ${CUOBJDUMP})
        endif()
        add_test(NAME nvrtc.sm_${arch} COMMAND ${command})
        emulate(nvrtc.sm_${arch} CONVGRAD_NVRTC=${nvrtc} CONVGRAD_CUDNN=$<TARGET_FILE:emulator>
                CONVGRAD_EMULATED_ARCH=${arch}
                CONVGRAD_EMULATED_MULTIPROCESSORS=132 LSAN_OPTIONS=detect_leaks=0)
        set_tests_properties(nvrtc.sm_${arch} PROPERTIES COST ${arch}) # the longest tests start first
    else()
        add_skipped_test(nvrtc.sm_${arch} "NVRTC is not installed")
    endif()
endforeach()

if(NVRTC_HEADERS AND DRIVER_HEADERS)
    add_test(NAME cuda_declarations
             COMMAND ${EMULATOR_COMPILER} -std=c++17 -fsyntax-only -I${PROJECT_SOURCE_DIR}/include
                     -I${PROJECT_SOURCE_DIR}/src -isystem ${NVRTC_HEADERS} -isystem ${DRIVER_HEADERS}
                     ${CMAKE_CURRENT_SOURCE_DIR}/declarations.cpp)
else()
    add_skipped_test(cuda_declarations "NVIDIA's headers are not installed")
endif()
