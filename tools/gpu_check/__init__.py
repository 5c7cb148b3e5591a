"""Runs the GPU's tests and benchmarks from the bundle. It needs only Python's own library."""
