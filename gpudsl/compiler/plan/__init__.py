"""The execution plan: launches in order, with their arguments and their workspace."""
