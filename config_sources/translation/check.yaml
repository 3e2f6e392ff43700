# Lists every problem in the data, and whatever else this bundle's pipeline.yaml would refuse with the same settings.
# It trains nothing. It is that pipeline.yaml with another last line.
data: null
output_dir: output
source_contrasts: null
target_contrasts: null

#: use translation/pipeline.yaml
run: [$monai_gen.runner.Pipeline().check()]
