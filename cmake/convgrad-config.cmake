# Defines convgrad::convgrad, the shared library, and convgrad::static.
include("${CMAKE_CURRENT_LIST_DIR}/convgrad-targets.cmake")
