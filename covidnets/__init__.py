"""COVID-Nets chest-CT classifiers, served by NVIDIA Triton."""
