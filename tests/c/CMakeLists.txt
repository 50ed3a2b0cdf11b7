# These programs use the public header and the shared library, as any other would.
set_directory_properties(PROPERTIES LABELS c)

add_library(test_support STATIC
    support/array.c support/call.c support/case.c support/device.c support/draw.c support/number.c
    support/oracle.c support/plant.c support/process.c support/settings.c support/trial.c)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
target_link_libraries(test_support PUBLIC convgrad Threads::Threads ${CMAKE_DL_LIBS} m)

foreach(program conv_norm errors extremes interrupt known norm norm_groups packing plans random rounding together)
    add_executable(test_${program} test_${program}.c)
    target_link_libraries(test_${program} PRIVATE test_support)
endforeach()

# Tests run side by side and ask for more threads than there may be cores, so idle threads must not spin.
function(add_c_test name)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

# Under the sanitizers, which are several times slower, it takes the first quarter of a long run.
function(add_random_test name)
    if(CMAKE_C_FLAGS MATCHES "-fsanitize=address" AND ARGN MATCHES "count=([0-9][0-9][0-9]+)")
        math(EXPR count "${CMAKE_MATCH_1} / 4")
        list(TRANSFORM ARGN REPLACE "^count=.*" "count=${count}")
    endif()
    add_c_test(random.${name} test_random ${ARGN})
endfunction()

foreach(program conv_norm errors extremes interrupt known packing plans rounding together)
    add_c_test(${program} test_${program})
endforeach()
add_c_test(norm test_norm)
add_c_test(norm.cuda test_norm cuda)
add_c_test(norm_groups test_norm_groups)
add_c_test(norm_groups.cuda test_norm_groups cuda)
add_c_test(conv_norm.cuda test_conv_norm cuda 24)
add_c_test(known.cuda test_known cuda)
add_c_test(packing.cuda test_packing cuda)
add_c_test(plans.cuda test_plans cuda)
add_c_test(rounding.cuda test_rounding cuda)
add_c_test(together.cuda test_together cuda)

add_random_test(reference engine=reference count=3000 scale=5)
add_random_test(cpu count=2000 seed=1)
add_random_test(cpu_columns kernel=cpu_dense layer=dense c=70 k=40 groups=1 taps=3 dilation=4 pad=4 count=60)
add_random_test(cpu_subgrids kernel=cpu_depthwise layer=depthwise stride=1 dilation=2 layout=last count=200)
add_random_test(gram kernel=gram pass=norms count=400 scale=20)
add_random_test(cuda_gram engine=cuda kernel=gram pass=norms count=20 scale=20)
add_random_test(cuda_long_norms engine=cuda kernel=dense-weight pass=norms n=5 c=192 k=256 groups=1 size=6x5 count=8)
add_random_test(cuda_norms engine=cuda kernel=dense-norms pass=norms n=3 count=30 scale=20)
add_random_test(bands engine=cpu pass=norms limit=3000 count=150 scale=20)
foreach(isa portable avx2 avx512) # a CPU without one runs the next narrower
    foreach(layer dense thin grouped depthwise)
        add_random_test(cpu_${layer}.${isa} isa=${isa} kernel=cpu_${layer} layer=${layer} count=400 seed=2)
    endforeach()
    set(winograd isa=${isa} kernel=cpu_winograd layer=dense taps=3 stride=1 count=200)
    add_random_test(cpu_winograd.${isa} ${winograd} real=1) # small integers hold zeros, which it would decline
    add_random_test(cpu_winograd_allowed.${isa} ${winograd} winograd=1)
    add_random_test(cpu_col2im.${isa} isa=${isa} kernel=cpu_col2im count=600)
    add_random_test(cpu_bias.${isa} isa=${isa} kernel=cpu_bias pass=bias count=200)
endforeach()
add_random_test(gpu device=cuda count=80 seed=3)
add_random_test(cuda engine=cuda count=80 seed=4)
add_random_test(cuda_gemm engine=cuda kernel=gemm layer=aligned count=30 seed=7)
add_random_test(cuda_gemm_mma engine=cuda kernel=gemm layer=aligned count=30 seed=8)
set_property(TEST random.cuda_gemm_mma APPEND PROPERTY ENVIRONMENT CONVGRAD_GPU=mma)
# An H100 takes pairs of blocks for these, which the emulator cannot run side by side.
set(gemm engine=cuda kernel=gemm size=14x14 n=16)
add_random_test(cuda_pairs_taps ${gemm} pass=weight type=bf16 c=248 k=248 taps=3 pad=1 layout=last)
add_random_test(cuda_pairs_forward ${gemm} pass=forward type=bf16 c=728 k=728 taps=1 layout=last)
add_random_test(cuda_pairs_edited engine=cuda kernel=gemm pass=forward type=f32 tf32=1 n=32 c=512 k=256 size=28x28 taps=1
                x.scale=channel x.shift=channel)
# Its result is written channels-last, and then transposed.
add_random_test(cuda_gemm_transposed ${gemm} pass=weight type=bf16 c=256 k=256 taps=3 layout=first)
add_random_test(cudnn engine=cudnn count=80 seed=5)
foreach(pass weight norms) # slices that add up, with NaN beside what is not chosen
    add_random_test(cudnn_${pass}_slices engine=cudnn pass=${pass} type=f32 n=3 c=8 k=12 size=40x40 taps=3 count=6
                    dy.channels=quarter plant=nan limit=40000)
endforeach()

# The planner's staging and slicing, driven by a family that needs them. This one links the library's insides.
add_executable(test_staging test_random.c picky_engine.c)
target_include_directories(test_staging PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_staging PRIVATE convgrad_objects test_support)
target_link_options(test_staging PRIVATE LINKER:--wrap=cg_reference_engine)
add_c_test(random.staging test_staging kernel=picky count=4000 scale=3 seed=6)

# So does this one, to stand between the library and the allocator.
add_executable(test_allocation test_allocation.c)
target_link_libraries(test_allocation PRIVATE convgrad_objects test_support)
# GNU ld wraps the shared libraries' calls too, and refuses a wrapper that is hidden from them.
set_target_properties(test_allocation PROPERTIES C_VISIBILITY_PRESET default)
foreach(function malloc calloc posix_memalign free)
    target_link_options(test_allocation PRIVATE LINKER:--wrap=${function})
endforeach()
add_c_test(allocation test_allocation)

# And this one, to make a problem that no call can.
add_executable(test_edits test_edits.c)
target_include_directories(test_edits PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_edits PRIVATE convgrad_objects test_support)
add_c_test(edits test_edits)

# And this one, to give each thread a task of its own making.
add_executable(test_barrier test_barrier.c)
target_include_directories(test_barrier PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_barrier PRIVATE convgrad_objects test_support)
add_c_test(barrier test_barrier)

# For tools/tidy.py, and to plan for a GPU without compiling.
add_library(nvrtc_recorder MODULE nvrtc_recorder.c)
target_include_directories(nvrtc_recorder PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

find_program(EMULATOR_COMPILER NAMES c++ g++ clang++)
if(EMULATOR_COMPILER)
    add_c_test(extremes.cuda test_extremes cuda)
    set_property(TEST extremes.cuda APPEND PROPERTY ENVIRONMENT
        CONVGRAD_CUDA_DRIVER=$<TARGET_FILE:emulator> CONVGRAD_NVRTC=$<TARGET_FILE:nvrtc_recorder>
        CONVGRAD_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)

    add_executable(test_cudnn_plans test_cudnn_plans.c)
    target_link_libraries(test_cudnn_plans PRIVATE test_support emulator)
    add_c_test(cudnn_plans test_cudnn_plans)
    set_property(TEST cudnn_plans APPEND PROPERTY ENVIRONMENT CONVGRAD_CUDA_DRIVER=$<TARGET_FILE:emulator>
        CONVGRAD_CUDNN=$<TARGET_FILE:emulator> CONVGRAD_NVRTC=$<TARGET_FILE:nvrtc_recorder>
        CONVGRAD_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endif()

function(add_example name output)
    add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.c)
    target_link_libraries(${name} PRIVATE convgrad)
    add_c_test(example.${name} ${name})
    set_tests_properties(example.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${output}")
endfunction()
add_example(weight_gradient "filter 0: 28 36 35\nfilter 1: 0 0 0\n")
add_example(fused_block "z: 0 2 0 2\nbehind the ReLU: 0 8 0 11, in all 19\ndx, where z is positive: 6.5 12.5\n")
