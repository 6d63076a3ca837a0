"""Puts a cache configuration under traffic: `python -m runner`. Its modules are not public."""

__all__: list[str] = []
