"""The job system: when and in which process the pipeline runs. The pipeline never imports it."""
