# The shared and the static C library, and their installation with a CMake package and pkg-config files.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(convgrad SHARED)
target_link_libraries(convgrad PRIVATE convgrad_objects)
set_target_properties(convgrad PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

# An archive of the objects would offer every internal name to a program's linker. So they are first joined
# into one object, in which those names become local.
set(joined ${CMAKE_CURRENT_BINARY_DIR}/convgrad.o)
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    set(finish_lto -flinker-output=nolto-rel) # objcopy cannot edit what -flto leaves
endif()
add_custom_command(
    OUTPUT ${joined}
    COMMAND ${CMAKE_C_COMPILER} -r -nostdlib ${finish_lto} $<TARGET_OBJECTS:convgrad_objects> -o ${joined}
    COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${joined}
    DEPENDS convgrad_objects $<TARGET_OBJECTS:convgrad_objects>
    COMMENT "Joining the objects of the static library"
    COMMAND_EXPAND_LISTS VERBATIM)
add_library(convgrad_static STATIC ${joined})
set_target_properties(convgrad_static PROPERTIES OUTPUT_NAME convgrad EXPORT_NAME static LINKER_LANGUAGE C)

# What a program links beside it. OpenMP's runtime must be the one of the compiler that built the library.
set(needed "")
foreach(name IN LISTS OpenMP_C_LIB_NAMES)
    cmake_path(GET OpenMP_${name}_LIBRARY PARENT_PATH folder)
    if(NOT folder IN_LIST CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
        list(APPEND needed -L${folder})
    endif()
    list(APPEND needed -l${name})
endforeach()
list(APPEND needed -lpthread -l${CMAKE_DL_LIBS} -lm)
list(REMOVE_DUPLICATES needed)
target_link_libraries(convgrad_static INTERFACE ${needed})

foreach(library convgrad convgrad_static)
    target_include_directories(${library} INTERFACE
        $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
add_library(convgrad::convgrad ALIAS convgrad)
add_library(convgrad::static ALIAS convgrad_static)

if(NOT CONVGRAD_INSTALL)
    return()
endif()

install(FILES include/convgrad.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(TARGETS convgrad convgrad_static EXPORT convgrad)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/convgrad)
install(EXPORT convgrad NAMESPACE convgrad:: FILE convgrad-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(convgrad-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/convgrad-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/convgrad-config-version.cmake
    DESTINATION ${package_folder})

# Paths start from the .pc file itself, so that `cmake --install --prefix` and a moved tree both work.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
    OUTPUT_VARIABLE headers_from_libraries)
list(JOIN needed " " needed)
function(install_pkg_config name libs private_libs)
    configure_file(cmake/convgrad.pc.in ${name}.pc @ONLY)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
install_pkg_config(convgrad -lconvgrad "${needed}")
install_pkg_config(convgrad-static "-l:libconvgrad.a ${needed}" "") # -lconvgrad would find the shared one
