"""What every layer uses: errors, dtypes, source locations, trees, caches and files."""
