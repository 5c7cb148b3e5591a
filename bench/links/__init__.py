"""Benchmarks of links, between two network namespaces of their own."""
