"""Reading JSON as people really save it."""
