"""MAISI's published files."""
