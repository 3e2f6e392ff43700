# A diffusion autoencoder: an encoder of short codes, trained with the U-Net that decodes them. It ends by
# reconstructing held-out scans. generate.yaml does that for any `scans`, and interpolates between them.
code_channels: 4
code_grid: 4              # a code has code_channels x code_grid**3 numbers
num_phantoms: 100

include: [pipeline.yaml]
stages: [autoencoder, encode, diffusion, generate]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

latent_patch_size: null
scans: "@held_out_cases"
volume_conditioners: ["$monai_gen.networks.CodeConditioner(@model.latent_channels(), @code_channels, @code_grid)"]
