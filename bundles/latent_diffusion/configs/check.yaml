# Lists every problem in the data, or summarises it, and trains nothing.
output_dir: output
include: [shared/training.yaml]
stages: []
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
by_scan_size: {...}
by_slice_size: {...}
data_list: {...}
dataset: {...}
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
model: {...}
train: {..., trainer: {...}}
