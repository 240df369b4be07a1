"""What `explain` and `profile` give, and its rendering as text and SVG."""
