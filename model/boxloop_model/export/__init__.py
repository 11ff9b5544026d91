"""Exports a model to ONNX, so that it runs without boxloop. `onnx_writer` is the entry point."""
