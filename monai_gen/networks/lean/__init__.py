"""A denoiser that is built for volumes, and its ControlNet."""
