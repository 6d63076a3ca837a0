"""Reading text and JSON as people really save them."""
