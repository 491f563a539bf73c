"""Sealed hosts and guests, built from namespaces, for the demo, the tests and the benchmarks."""
