"""Speed measurements, as ratios to peers in one run."""
