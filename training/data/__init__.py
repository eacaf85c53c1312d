"""Labelled slices, and who is on which side of a split."""
