"""From checkpoints, through ONNX and an engine, to a verified model version."""

# Best first.
ENGINES = ("tensorrt", "fused-gpu", "fused-cpu")
