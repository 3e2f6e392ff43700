"""The bundles: configs and their documentation, with no Python of their own."""
