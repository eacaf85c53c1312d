"""Running and supervising Triton, and the steps that it runs."""
