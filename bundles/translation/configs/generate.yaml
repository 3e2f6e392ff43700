# Translates or restores real scans. latent_diffusion's generate.yaml, which this is, has the other settings.
output_dir: samples
model_dir: output/model
scans: null               # a source scan, a folder of them or a data list
num_samples: 4            # for each scan; several give a mean and an uncertainty map
spacing: null             # of the result; null is the model's for a restored scan, and else the scan's own

include: [latent_diffusion/configs/generate.yaml]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
anatomy_sizes: {...}
copy_guard: {...}
covariate_values: {...}
decoder: {...}
demographics: {...}
encoder: {...}
evaluator: {...}
guidance: {...}
inferer: {...}
real_scans: {...}
requests: {..., layout: {...}, edit_options: {...}}
sample_folder: {...}
sample_generator: {...}
synthesizer: {...}
