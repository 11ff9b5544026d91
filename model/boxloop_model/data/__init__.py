"""Boxes, images, data sets and their file formats. Nothing here involves a model."""
