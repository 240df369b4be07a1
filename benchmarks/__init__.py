"""Benchmarks. Each times gpudsl and its peers in the same run, and reports the ratios."""
