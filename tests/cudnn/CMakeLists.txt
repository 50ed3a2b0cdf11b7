# These tests need no GPU, but the headers and the library of NVIDIA's wheels, which PyTorch installs.
find_path(CUDNN_HEADERS cudnn_graph.h HINTS ${wheels} PATH_SUFFIXES cudnn/include)
find_file(CUDNN_LIBRARY libcudnn.so.9 HINTS ${wheels} PATH_SUFFIXES cudnn/lib)

if(NOT CUDNN_HEADERS OR NOT CUDNN_LIBRARY)
    add_test(NAME cudnn COMMAND ${CMAKE_COMMAND} -E echo "skipped: cuDNN 9 is not installed")
    set_tests_properties(cudnn PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
    return()
endif()

foreach(name declarations planning)
    add_executable(cudnn_${name} ${name}.c)
    target_include_directories(cudnn_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_include_directories(cudnn_${name} SYSTEM PRIVATE ${CUDNN_HEADERS} cuda)
    target_link_libraries(cudnn_${name} PRIVATE convgrad_objects)
    add_test(NAME cudnn_${name} COMMAND cudnn_${name})
    set_tests_properties(cudnn_${name} PROPERTIES ENVIRONMENT CONVGRAD_CUDNN=${CUDNN_LIBRARY} SKIP_RETURN_CODE 77)
endforeach()

# cuBLAS, which cuDNN calls, leaks whenever it fails to find a GPU.
set_property(TEST cudnn_planning APPEND PROPERTY ENVIRONMENT LSAN_OPTIONS=detect_leaks=0)
