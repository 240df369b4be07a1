"""`@kernel`: from Python source to scalar programs, and the combinators that run them."""
