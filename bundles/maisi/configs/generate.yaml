# From a variant's name to volumes: imports what is needed, once, and then generates.
# The settings of import.yaml and of latent_diffusion's generate.yaml all work here.
output_dir: samples
variant: rflow-ct
mask_model: $bool(@generate_masks or @anatomy_sizes or @demographics)
library: $bool(@anatomy or @body_region) and not (@masks or @mask_library or @mask_model)

include: [import.yaml, latent_diffusion/configs/generate.yaml]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]

model: $@converted.model
requests: {..., mask_library: $@mask_library or @converted.library}

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
anatomy_sizes: {...}
converted: {...}
copy_guard: {...}
covariate_values: {...}
decoder: {...}
demographics: {...}
encoder: {...}
evaluator: {...}
guidance: {...}
inferer: {...}
real_scans: {...}
sample_folder: {...}
sample_generator: {...}
synthesizer: {...}
