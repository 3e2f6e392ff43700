"""What a run will take, before it starts: timed on this machine, or counted for a GPU that is not here."""

from monai_gen.planning.budget import TimeBudget
from monai_gen.planning.costs import StageCost
from monai_gen.planning.plan import plan_run
from monai_gen.planning.recipe import plan_recipe

__all__ = ["StageCost", "TimeBudget", "plan_recipe", "plan_run"]
