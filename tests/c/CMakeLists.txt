# These programs use the public header and the shared library, as any other would.
add_library(test_support STATIC
    support/array.c support/call.c support/case.c support/device.c support/draw.c support/number.c
    support/oracle.c support/settings.c support/trial.c)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
target_link_libraries(test_support PUBLIC convgrad Threads::Threads ${CMAKE_DL_LIBS} m)

add_executable(test_random test_random.c)
target_link_libraries(test_random PRIVATE test_support)

function(add_random_test name)
    add_test(NAME random.${name} COMMAND test_random ${ARGN})
    set_tests_properties(random.${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

add_random_test(reference engine=reference count=1500 scale=5)
add_random_test(cpu count=1500 seed=1)
