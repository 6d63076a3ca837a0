"""Sweeps: running their jobs under any launcher, and comparing the results."""
