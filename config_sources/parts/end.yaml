# What every config with stages ends with.

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
