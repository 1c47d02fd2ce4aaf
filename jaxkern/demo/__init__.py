"""What `python -m jaxkern` and the benchmarks share. None of it is public API."""
