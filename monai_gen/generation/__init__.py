"""From settings to requests, from a request to a sample, and the folder that samples go to."""

from monai_gen.generation.fields import with_fields
from monai_gen.generation.maker import MadeSample, SampleMaker
from monai_gen.generation.planning import needs_controlnet, plan_samples, with_varied_lesions
from monai_gen.generation.provenance import cases_of_run, cases_of_split
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.generation.scan_planning import ScanPlanner, scan_cases
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.generation.taught_patches import DecodedPatches, TrajectoryPatches
from monai_gen.generation.teacher_requests import TeacherRequests, plan_teacher_requests
from monai_gen.generation.trajectories import TrajectoryCache, TrajectoryRecorder

__all__ = [
    "DecodedPatches",
    "TeacherRequests",
    "MadeSample",
    "SampleFolder",
    "SampleMaker",
    "SampleRequest",
    "ScanPlanner",
    "Synthesizer",
    "TrajectoryCache",
    "TrajectoryPatches",
    "TrajectoryRecorder",
    "cases_of_run",
    "cases_of_split",
    "needs_controlnet",
    "plan_teacher_requests",
    "plan_samples",
    "scan_cases",
    "with_fields",
    "with_varied_lesions",
]
