target_sources(convgrad_objects PRIVATE query.c)
set_source_files_properties(query.c TARGET_DIRECTORY convgrad_objects PROPERTIES COMPILE_OPTIONS "${openmp_flags}")
