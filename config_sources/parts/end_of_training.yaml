# What every config that trains ends with.

#: use parts/end.yaml
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
