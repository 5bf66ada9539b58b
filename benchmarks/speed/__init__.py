"""Side-by-side benchmarks. benchmarks/README.md describes each row."""
