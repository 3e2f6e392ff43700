"""From a data list to training batches: the check, the split, caches, patches and loaders."""
