target_sources(convgrad_objects PRIVATE driver.c gpu.c library.c once.c)
