# A whole config that generates from a model folder.

stages: [generate]
#: use parts/stored_model.yaml
#: use parts/generate.yaml
#: use parts/from_scans.yaml
synthesizer::compile: "@compile"
decoder::compile: "@compile"
#: use parts/end.yaml
dataset_dir: "@masks"
dataset: "@requests"
network_def: $Networks.of(@model)
