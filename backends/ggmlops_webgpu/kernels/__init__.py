"""WGSL. Nothing here needs a driver."""
