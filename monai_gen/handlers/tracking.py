"""MLflow, as ``--tracking mlflow`` attaches it."""

from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine
from monai.handlers import MLFlowHandler
from monai.utils import optional_import

from monai_gen.errors import UserError


class MLflowRun(MLFlowHandler):
    """MONAI's handler, with a run for one stage. A stage that is resumed continues its run.

    Args:
        settings: logged as the run's parameters. MLflow keeps the first value of each.
        options: see ``monai.handlers.MLFlowHandler``. ``run_name`` goes before the stage's name.
    """

    def __init__(self, *, stage: str, settings: Mapping[str, Any], run_name: str | None = None, **options: Any) -> None:
        if not optional_import("mlflow")[1]:
            raise UserError("--tracking mlflow needs the 'tracking' extra: pip install mlflow")
        super().__init__(run_name=f"{run_name} {stage}" if run_name else stage, **options)
        self.settings = settings

    def start(self, engine: Engine) -> None:
        super().start(engine)
        run: Any = self.cur_run
        logged = self.client.get_run(run.info.run_id).data.params
        for name in self.settings.keys() - logged.keys():
            self.client.log_param(run.info.run_id, name, self.settings[name])
