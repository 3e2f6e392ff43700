# An overlay that plans any pipeline in place of running it, as plan.yaml does for the main one.
gpu_memory_gb: null   # Count the memory for a GPU of this size, in place of timing this machine.
gpu_precision: bf16
run: [$monai_gen.runner.plan_run()]
