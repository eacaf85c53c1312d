"""Slices to a study's verdict, and the calibration behind it."""
