"""What all layers use: files, devices, seeds and limits."""
