# Lists every problem in the data, or summarises it, and trains nothing.
include: [shared/training.yaml]
stages: []
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]
