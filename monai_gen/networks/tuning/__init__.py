"""Faster execution of stock MONAI networks."""
