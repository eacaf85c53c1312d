"""The thin gRPC client, and what it prints and writes."""
