# Trains an encoder of short codes with the U-Net that decodes them, and then reconstructs held-out scans.
# generate.yaml does that for any scans, and interpolates between them.
data: null
output_dir: output
preset: auto
max_steps: null

#: use parts/data.yaml
#: use parts/autoencoder.yaml

# A code has code_channels x code_grid**3 numbers.
code_conditioner: {_target_: monai_gen.networks.conditioners.volumes.CodeConditioner, latent_channels: $@model.latent_channels(), code_channels: 4, code_grid: 4}

#: use parts/diffusion.yaml
#: use parts/generate_in_run.yaml
#: use parts/from_scans.yaml
#: use parts/report_in_run.yaml
#: use parts/end_of_training.yaml
stages: [autoencoder, encode, diffusion, generate]
num_phantoms: 100
scans: "@held_out_cases"
recipe::family: diffusion_autoencoder
volume_conditioners: ["@code_conditioner"]
