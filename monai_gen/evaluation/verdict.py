"""The report's opening: what its figures say, in a few plain sentences."""

from collections.abc import Mapping

from monai_gen.evaluation.findings import Figure, Finding
from monai_gen.evaluation.segmentation import WEAK_DICE
from monai_gen.evaluation.study import Study

# In dB. A smaller gap in fine detail is hard to see.
_VISIBLE_DETAIL = 1.0
_FEW_SCANS = 20


def verdict(findings: Mapping[str, Finding], study: Study) -> list[str]:
    """A sentence for each question that was measured. It names no scan."""

    def figure(measure: str, *keys: str) -> tuple[float, float] | None:
        """The first of these figures that both the samples and the real scans have."""
        figures: Mapping[str, Figure] = findings[measure].figures if measure in findings else {}
        both = (figures[key] for key in keys if key in figures)
        return next(((item.value.value, item.real.value) for item in both if item.value and item.real), None)

    sentences = [findings["lesions"].details["conclusion"]] if "lesions" in findings else []
    channels = {own.key(""): f"samples' {own.channel.name} images" for own in study.contrasts if not own.only}
    for suffix, subject in (channels or {"": "samples"}).items():
        if (found := figure("features", f"frechet_mean{suffix}")) and found[1] > 0:
            sentences.append(
                f"To a pretrained network, the {subject} are {found[0] / found[1]:.1f} times as far from real scans as "
                "other real scans are."
            )
        if found := figure("features", f"classifier_auc{suffix}"):
            sentences.append(f"A classifier tells them from real scans with an AUC of {found[0]:.2f}; chance is 0.5.")
        if found := figure("spectrum", f"fine_detail{suffix}"):
            gap = min(found[0], found[0] - found[1], key=abs)  # To the nearer of the two real sets.
            look = "smoother than" if gap < 0 else "grainier than"
            look = "about as sharp as" if abs(gap) < _VISIBLE_DETAIL else look
            sentences.append(f"The {subject} are {look} real scans ({gap:+.1f} dB of fine detail).")
    if found := figure("masks", "dice_held_out_masks", "dice_other_masks", "dice_training_masks"):
        sentences.append(
            "The segmenter is too weak to tell whether the samples follow their masks."
            if found[1] < WEAK_DICE
            else f"A segmenter finds the samples' masks at a Dice of {found[0]:.2f}, and real ones at {found[1]:.2f}."
        )
    if "copies" in findings and (flagged := findings["copies"].figures["flagged"]).value:
        real = f", as are {flagged.real.value:.0%} of real scans that the model never saw" if flagged.real else ""
        sentences.append(f"{flagged.value.value:.0%} of the samples are flagged as copies of a training scan{real}.")
    if checks := study.copy_checks:
        sentences.append(
            f"Before this report, generation withheld {checks['withheld']} sample(s) as copies, drew "
            f"{checks['drawn_again']} again for that reason, and saved {checks['unchecked']} unchecked."
        )
    # Samples of held-out masks would show the segmenter the labels that it is tested on.
    if found := figure("usefulness", "dice_training_masks", "dice_other_masks"):
        sentences.append(
            f"A segmenter trained only on samples has a Dice of {found[0]:.2f} on real scans, and one trained on real "
            f"pairs {found[1]:.2f}."
        )
    if not sentences:
        return ["None of the measures that give a verdict could run."]
    if not study.split.held_out:
        sentences.append("No real scan was held out, so these figures flatter the model.")
    samples, held_out = len(study.samples), len(study.held_out)
    if min(samples, held_out) < _FEW_SCANS:
        sentences.append(f"With {samples} sample(s) and {held_out} held-out scan(s), none of this is firm.")
    return sentences
