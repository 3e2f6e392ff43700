# An overlay that checks any pipeline in place of running it, as check.yaml does for the main one.
run: [$monai_gen.runner.Pipeline().check()]
