cmake_minimum_required(VERSION 3.26)

file(STRINGS include/convgrad.h version_line REGEX "^#define CG_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(convgrad VERSION ${version} LANGUAGES C)

option(CONVGRAD_PYTHON "Build the Python extension" OFF)
option(CONVGRAD_TESTS "Build the C tests" OFF)
option(CONVGRAD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${CONVGRAD_WERROR}>:-Werror>)

find_package(Threads REQUIRED)

# Compiled once, for the shared library, the Python extension and the tests. Each folder adds its own files.
add_library(convgrad_objects OBJECT)
target_include_directories(convgrad_objects PUBLIC include PRIVATE src)
target_compile_definitions(convgrad_objects PRIVATE _GNU_SOURCE)
target_link_libraries(convgrad_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
foreach(folder core reference cpu runtime cuda cudnn)
    add_subdirectory(src/${folder})
endforeach()

if(CONVGRAD_PYTHON)
    add_subdirectory(python)
endif()

if(NOT SKBUILD)
    add_library(convgrad SHARED)
    target_link_libraries(convgrad PRIVATE convgrad_objects)
    target_include_directories(convgrad PUBLIC include)
    set_target_properties(convgrad PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

if(CONVGRAD_TESTS)
    enable_testing()
    add_subdirectory(tests/c)
    add_subdirectory(tests/cudnn)
    add_subdirectory(tests/emulator)
    add_subdirectory(tests/fuzz)
endif()
