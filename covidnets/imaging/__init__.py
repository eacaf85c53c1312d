"""From file bytes to the canvas that the networks read."""
