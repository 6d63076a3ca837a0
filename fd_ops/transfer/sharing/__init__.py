"""Caches and signals that are published between the processes of one host."""
