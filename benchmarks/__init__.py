"""Measures Doorstep, beside Neutron's own agents where there is one. See docs/benchmarks.md."""
