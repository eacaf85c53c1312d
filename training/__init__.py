"""Networks, data sets, the training loop and its metrics."""
