# The kernels travel inside the library as text, for NVRTC to compile for the card at hand. So do the headers
# that they share with the host.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS *.cu *.cuh *args.h)
list(APPEND kernel_files ${CMAKE_CURRENT_SOURCE_DIR}/device/integers.h ${root}/norm/formulas.h ${root}/norm/partials.h
    ${root}/tensor/activation.h ${root}/tensor/coefficient.h ${root}/tensor/float_bits.h
    ${root}/tensor/packing.h ${root}/tensor/rounding.h)
set(embed ${CMAKE_CURRENT_SOURCE_DIR}/jit/embed.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.c)
add_custom_command(
    OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${kernel_files}" -DROOT=${root} -DOUTPUT=${embedded} -P ${embed}
    DEPENDS ${kernel_files} ${embed}
    COMMENT "Embedding the CUDA kernels"
    VERBATIM)
add_custom_target(convgrad_kernels DEPENDS ${embedded})
add_dependencies(convgrad_objects convgrad_kernels)
target_sources(convgrad_objects PRIVATE ${embedded})
