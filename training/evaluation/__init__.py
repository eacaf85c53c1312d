"""Scoring and calibrating trained networks."""
