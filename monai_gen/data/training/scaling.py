"""The intensity rule that a data set gets."""

from monai_gen.data.cases import DataList
from monai_gen.data.modality import IntensityRule


def rule_for(rule: IntensityRule, data_list: DataList) -> IntensityRule:
    """A rule that states that it has no channels stays so, where the cases' own modality scales them the same."""
    needed = any(c.window for c in data_list.channels) or any(c.modality == "multimodal" for c in data_list.cases)
    if rule.channels or ("channels" in rule.model_fields_set and not needed):
        return rule
    return rule.model_copy(update={"channels": data_list.channels}) if data_list.channels else rule
