# Translates or restores real scans. latent_diffusion's generate.yaml, which this is, has the other settings.
model_dir: output/model
scans: null               # a source scan, a folder of them or a data list
num_samples: 4            # for each scan; several give a mean and an uncertainty map
spacing: null             # of the result; null is the model's for a restored scan, and else the scan's own

include: [latent_diffusion/configs/generate.yaml]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]
