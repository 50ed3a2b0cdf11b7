cmake_minimum_required(VERSION 3.26) # for the limited API
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

Python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI
    binding/arguments.c binding/arrays.c binding/call.c binding/describe.c binding/errors.c binding/neighbours.c
    binding/layer.c binding/layer_conv.c binding/layer_key.c binding/layer_norm.c binding/layer_shapes.c binding/lazy.c
    binding/magnitudes.c binding/module.c binding/norm.c binding/pack.c binding/results.c
    binding/stand_ins.c binding/torch.c)
target_link_libraries(_core PRIVATE convgrad_objects)
# Another copy of the library in the process must not answer this one's calls.
target_link_options(_core PRIVATE LINKER:-Bsymbolic)

if(SKBUILD)
    # PyTorch brings an OpenMP runtime. Whichever of the two is imported first, both then use that one.
    # The wheel's own copy serves where there is no PyTorch. It keeps its name, so that only one is ever loaded.
    set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;$ORIGIN/../convgrad.libs")
    install(TARGETS _core DESTINATION convgrad)
    if(OpenMP_gomp_LIBRARY)
        file(REAL_PATH ${OpenMP_gomp_LIBRARY} runtime)
        install(FILES ${runtime} DESTINATION convgrad.libs RENAME libgomp.so.1)
    endif()
else()
    # Leaves a whole package in this folder of the build tree, for PYTHONPATH.
    set(package ${CMAKE_CURRENT_BINARY_DIR}/convgrad)
    set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
    add_custom_target(python_sources ALL
        ${CMAKE_COMMAND} -E copy_directory_if_different ${CMAKE_CURRENT_SOURCE_DIR}/convgrad ${package})
    add_dependencies(_core python_sources)

    # An installation would write these from pyproject.toml. torch.compile finds its backend there.
    set(metadata ${package}-${PROJECT_VERSION}.dist-info)
    file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: convgrad\nVersion: ${PROJECT_VERSION}\n")
    file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\nconvgrad = convgrad._backend:backend\n")
endif()
