# Checks that LIBRARY exports the functions of HEADER, and nothing else.
file(STRINGS ${HEADER} declarations REGEX "^CG_API ")
string(REGEX MATCHALL "cg_[a-z_]+\\(" declared "${declarations}")
string(REPLACE "(" "" declared "${declared}")

execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY}
    OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE " [^\n]*" "" table "${table}")
string(REGEX MATCHALL "[^\n]+" exported "${table}")
list(FILTER exported EXCLUDE REGEX "^_") # the linker's and the sanitizers' own

list(SORT declared)
list(SORT exported)
if(NOT declared OR NOT declared STREQUAL exported)
    message(FATAL_ERROR "declared: ${declared}\nexported: ${exported}")
endif()
