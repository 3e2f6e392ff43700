# Generates with one of MAISI's published models. It first imports what is needed, once.
variant: rflow-ct
output_dir: samples
masks: null
anatomy: []
body_region: []
output_size: null
spacing: null
num_samples: 1

mask_model: $bool(@generate_masks or @anatomy_sizes or @demographics)
library: $bool(@anatomy or @body_region) and not (@masks or @mask_library or @mask_model)
#: use parts/maisi_import.yaml
#: use parts/generation.yaml
model: $@converted.model
requests::mask_library: $@mask_library or @converted.library
