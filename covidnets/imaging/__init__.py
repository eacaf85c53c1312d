"""Slice to canvas: finding the lungs, cropping, and screening out what is not a chest."""
