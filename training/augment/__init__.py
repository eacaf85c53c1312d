"""Varying slices as scanners, patients and converters do."""
