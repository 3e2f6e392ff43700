# Plans a pipeline in place of running it. plan.yaml has it; for another pipeline, use it as an overlay.
gpu_memory_gb: null       # count the memory for a GPU of this size, in place of timing this machine
gpu_precision: bf16       # that GPU's

run: ["$monai_gen.planning.plan_run(@stages, gpu_memory_gb=@gpu_memory_gb, gpu_precision=@gpu_precision)"]
