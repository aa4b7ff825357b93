"""The real servers that tests and benchmarks run against, on free loopback ports."""
