# Sets `wheels` to the folders of NVIDIA's wheels, whose libraries and headers some tests use.
find_package(Python COMPONENTS Interpreter)
if(Python_FOUND)
    execute_process(
        COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';')"
        OUTPUT_VARIABLE wheels OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
