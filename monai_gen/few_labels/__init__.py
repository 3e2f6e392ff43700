"""From a few labelled scans and many unlabelled ones to synthetic pairs and a segmenter."""
