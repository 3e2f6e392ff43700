# Restores thin slices from thick ones. It needs no pairs: each training patch is degraded on the fly.
slice_thickness: 4
added_noise: 0.01
