"""Each module prints a Markdown table. `python -m benchmarks` runs all that need no GPU."""
