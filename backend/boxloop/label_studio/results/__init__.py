"""Label Studio's result formats: reading regions as boxes, and writing boxes as regions."""
