"""Label Studio's API and data formats."""
