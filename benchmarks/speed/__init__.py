"""Side-by-side benchmarks. docs/benchmarks.md describes each row."""
