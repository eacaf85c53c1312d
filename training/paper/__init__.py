"""The paper's study, under its own protocol."""
