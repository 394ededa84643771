"""The benchmarks of the linked server and of the extensions."""
