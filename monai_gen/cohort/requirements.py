"""What a cohort's run refuses before it trains anything."""

from monai.bundle import ConfigParser

from monai_gen.data.io.dicom.writing import require_dicom_writer
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError, suggestion
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import CaseHashes


def check_requirements(parser: ConfigParser) -> None:
    value = parser.get_parsed_content
    data, model = value("dataset"), value("model")
    if not value("withhold_copies"):
        raise UserError("A cohort is always screened for copies. Unset withhold_copies.")
    for name in (name for name in value("measures") if name not in parser["all_measures"]):
        known = list(parser["all_measures"])
        raise UserError(f"measures has '{name}'.{suggestion(name, known)} Use any of: {', '.join(known)}.")
    if value("output_format") == "dicom":
        require_dicom_writer()
    if value("output_format") == "nnunet" and (not data.labelled or value("mask_input") == "unused"):
        raise UserError("An nnU-Net data set needs masks, and this cohort would have none. Use --output_format nifti.")
    _check_patients(data, model if model.exists else model.base, is_public=value("public_base_model"))
    value("cohort_folder").check()


def _check_patients(data: TrainingData, trained: ModelFolder | None, *, is_public: bool) -> None:
    """The screen needs every scan that has trained the model, and the attacks need patients who have not."""
    known = CaseHashes()
    if trained is not None:
        known = trained.training_cases or CaseHashes(num_unknown=trained.manifest.num_training_scans)
    if known.num_unknown and not is_public:
        raise UserError(
            f"The model has trained on {known.num_unknown} scan(s) of which there is no record here, so nothing could "
            "tell a copy of them, or whether a held-out patient is among them. Give base_model in the folder of the "
            "run that trained it. If its scans are public, and none is in data, use --public_base_model true."
        )
    missing = set(known.hashes) - {known.hash(data.facts[case.name].scan_digest) for case in data.train}
    if missing and not is_public:
        raise UserError(
            f"The model has trained on {len(missing)} scan(s) that are not among the training scans in data, so the "
            "screen could not find a copy of them. Add them, and hold none of them out. If they are public, use "
            "--public_base_model true."
        )
    seen = {data.patients[case.name] for case in data.cases if data.facts[case.name].scan_digest in known}
    if not {data.patients[case.name] for case in data.validation} - seen:
        raise UserError(
            "The evidence needs patients whom the model has never seen, and none is held out. Raise val_fraction, or "
            "add patients that base_model was not trained on."
        )
