"""The open-vocabulary detector: OWL-ViT finds objects by their names, and linear heads adapt it to the annotations."""
