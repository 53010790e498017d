"""Inductor's private APIs: options, wrappers, kernels and where they came from."""
