target_sources(convgrad_objects PRIVATE engine.c norm.c operations.c)
