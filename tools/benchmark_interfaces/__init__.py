"""Times each interface beside what a user would pick in its place. Run `python -m tools.benchmark_interfaces`."""
