"""Infrastructure that every network uses: device selection, batching, pretrained weights and optimizers."""
