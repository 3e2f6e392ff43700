# What the diffusion and ControlNet stages share.
include: [../encode.yaml]

latent_patch_size: <preset>          # in latent voxels; null trains on whole volumes
modality_dropout: 0.1                # the share of samples without their modality, which guidance needs
