"""The largest inputs that are taken. Anything beyond them is refused before it is read or made."""

MAX_AXIS_SIZE = 16384
MAX_SAMPLE_VOXELS = 1024**3
MAX_SAMPLES = 10**6
