"""What a run will take, before it starts: timed on this machine, or counted for a GPU that is not here."""

from monai_gen.planning.costs import StageCost
from monai_gen.planning.plan import plan_run

__all__ = ["StageCost", "plan_run"]
