"""Long-lived objects and operations that the pipeline, the server and the command line share."""
