"""The thin gRPC client: transport, retries, grouping and result types."""
