# Edits real scans. latent_diffusion's generate.yaml, which this is, has the other settings.
model_dir: output/model
scans: null               # a scan, a folder or a data list
edit: insert              # or remove, or extend

include: [latent_diffusion/configs/generate.yaml]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]
