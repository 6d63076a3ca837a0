"""The two roles of task=disaggregate."""
