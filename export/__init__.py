"""From checkpoints, through ONNX and an engine, to a verified model version."""
