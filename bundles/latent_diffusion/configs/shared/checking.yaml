# Checks a pipeline in place of running it. check.yaml has it; for another pipeline, use it as an overlay.
run: [$monai_gen.runner.check_run(@stages)]
