"""The architectures and their checkpoints."""
