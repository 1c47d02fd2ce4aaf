"""Times jaxkern beside the best plain JAX, in the same run: `python -m benchmarks`."""
