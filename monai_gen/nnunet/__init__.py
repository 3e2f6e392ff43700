"""Real cases and samples as an nnU-Net v2 data set, with folds that do not leak."""
