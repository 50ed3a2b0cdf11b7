target_sources(convgrad_objects PRIVATE engine.c operations.c)
