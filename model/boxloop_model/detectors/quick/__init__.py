"""The quick detector: small trainable heads on the cached features of frozen pretrained networks.

`trainer` is the entry point and produces a `model`. `network` combines the `heads`, which train on `samples`.
`ensemble` merges their boxes, with weights and thresholds that `tuning` selects. `serialization` defines the files.
"""
