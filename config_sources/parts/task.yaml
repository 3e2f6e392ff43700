# The end of a config without stages, whose work is done by building TASK.

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('TASK')]
