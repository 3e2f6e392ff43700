# From a variant's name to volumes: imports what is needed, once, and then generates.
# The settings of import.yaml and of latent_diffusion's generate.yaml all work here.
variant: rflow-ct
mask_model: $bool(@generate_masks or @anatomy_sizes)
library: $bool(@anatomy or @body_region) and not (@masks or @mask_library or @mask_model)

include: [import.yaml, latent_diffusion/configs/generate.yaml]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

model: $@converted.model
planned_requests: {mask_library: $@mask_library or @converted.library}
inferer: {}
