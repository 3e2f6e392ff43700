"""Which real cases are one patient's, and whose mask or scan each sample came from."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from monai_gen.data.cases import case_names
from monai_gen.data.io.listing import volume_stem
from monai_gen.data.patients import GroupRule, patients_of
from monai_gen.errors import UserError, brief
from monai_gen.nnunet.cases import CaseSet, Examined
from monai_gen.nnunet.generator import Generator
from monai_gen.utils.files import content_checksum

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    """A sample's ``name`` in the data set, and the real cases that it may come from.

    One that is not ``traced`` was made from someone's mask or scan, which was not found.
    """

    name: str
    sources: list[str]
    traced: bool = True


@dataclass(frozen=True)
class Patients:
    """``of_case`` is by a real case's name, and ``lineages`` by a sample's name in its own folder."""

    of_case: dict[str, str]
    lineages: dict[str, Lineage]

    def of_sample(self, lineage: Lineage) -> set[str]:
        return {self.of_case[source] for source in lineage.sources}


def _index(cases: Iterable[Examined], keys: Callable[[Examined], Iterable[object]]) -> defaultdict[object, set[str]]:
    found = defaultdict[object, set[str]](set)
    for item in cases:
        for key in keys(item):
            found[key].add(item.name)
    return found


class _Finder:
    """Finds real cases by what a sample's record and mask say of its source."""

    def __init__(self, real: CaseSet, groups: Mapping[str, str]) -> None:
        files = sorted({item.case.label for item in real.cases if item.case.label})
        # A list of masks names its cases after their files.
        as_mask = {file: (name, volume_stem(file)) for file, name in zip(files, case_names(files), strict=True)}
        self.by_name = _index(real.cases, lambda item: (item.name, item.case.name))
        self.by_file = _index(real.cases, lambda item: as_mask[item.case.label] if item.case.label else ())
        self.by_mask = _index(real.cases, lambda item: item.masks)
        self.by_group = _index(real.cases, lambda item: [groups[item.name], str(item.case.fields.get("patient"))])

    def named(self, name: str) -> set[str]:
        return self.by_name[name] or self.by_file[name]

    def sources(self, sample: Examined) -> set[str]:
        """Where the name and the mask disagree, both count."""
        name, patient = _source_name(sample), _stated_patient(sample)
        named = self.named(name) | (self.by_file[name] & self._alike(sample))
        found = (named & self._alike(sample)) or (named | self._alike(sample))
        if patient is not None and not found & self.by_group[patient]:
            found = found | self.by_group[patient]
        # A mask that was edited and saved as NAME_edited.
        starts = (name[: separator.start()] for separator in re.finditer(r"[_.-]", name))
        return found or {case for start in starts for case in self.by_name[start] | self.by_group[start]}

    def _alike(self, sample: Examined) -> set[str]:
        return {case for checksum in sample.masks for case in self.by_mask[checksum]}


def _source_name(sample: Examined) -> str:
    fields = sample.case.fields
    return str(fields.get("library_mask", fields.get("case", sample.name)))


def _stated_patient(sample: Examined) -> str | None:
    """Another tool's list may name it. So did earlier releases, which repeated the case's name if it was not known."""
    patient = sample.case.fields.get("patient")
    return None if patient is None or patient == sample.case.fields.get("case") else str(patient)


def _patients(real: CaseSet, group_by: GroupRule, generator: Generator) -> dict[str, str]:
    if group_by is None and generator.group_by is not None:
        logger.info("Patients are told apart as in the generator's training: group_by is '%s'.", generator.group_by)
    digests = {item.case.name: item.scan_digest for item in real.cases}
    found = patients_of([item.case for item in real.cases], group_by=group_by or generator.group_by, digests=digests)
    # A patient without an id goes by a case's name, which the export may have shortened.
    names = {item.case.name: item.name for item in real.cases if not (group_by or generator.group_by)}
    return {item.name: names.get(patient := found[item.case.name], patient) for item in real.cases}


def _with_second_scans(samples: Sequence[Examined], sources: dict[str, set[str]]) -> dict[str, set[str]]:
    """A diffusion autoencoder's sample may lie between its own scan and the next one."""
    by_case = {_source_name(item): sources[item.name] for item in samples}
    following = dict(zip(order := sorted(by_case), [*order[1:], *order[:1]], strict=True))
    blends = [item for item in samples if item.case.fields.get("from_scan") == "reconstruction" and sources[item.name]]
    return sources | {item.name: sources[item.name] | by_case[following[_source_name(item)]] for item in blends}


def _sample_name(sample: Examined, sources: Sequence[str], taken: set[str]) -> str:
    """``synthetic_`` and its own name, after its source's if that is not part of it."""
    prefix = f"{sources[0]}_" if len(sources) == 1 and sources[0] not in sample.name else ""
    name = f"synthetic_{prefix}{sample.name if len(prefix + sample.name) < 180 else _short(sample.name)}"
    while name.lower() in taken:
        name += f"_{_short(name)}"
    taken.add(name.lower())
    return name


def _short(name: str) -> str:
    return content_checksum(name)[:8]


def _has_no_source(sample: Examined) -> bool:
    """Its mask was drawn by a mask model."""
    fields = sample.case.fields
    if "from_patient" in fields:
        return fields["from_patient"] == "nothing"
    return "anatomy_sizes" in fields and "library_mask" not in fields


def trace_patients(
    real: CaseSet, samples: CaseSet, *, group_by: GroupRule = None, generator: Generator | None = None
) -> Patients:
    """Group the real cases by patient, and find each sample's source by its record's names and by its mask.

    Args:
        group_by: as in training. By default it is the ``generator``'s.
    """
    of_case = _patients(real, group_by, generator or Generator())
    finder = _Finder(real, of_case)
    own = {item.name: set() if _has_no_source(item) else finder.sources(item) for item in samples.cases}
    if len({of_case[item.name] for item in real.labelled}) < 2:
        raise UserError(
            f"The labelled cases ({brief((item.name for item in real.labelled), 5)}) are of one patient, and "
            "cross-validation needs two. Add cases, or correct group_by."
        )
    sources, taken = _with_second_scans(samples.cases, own), {name.lower() for name in of_case}
    lineages = {
        item.name: Lineage(
            _sample_name(item, sorted(own[item.name]), taken),
            sorted(sources[item.name]),
            traced=bool(sources[item.name]) or _has_no_source(item),
        )
        for item in samples.cases
    }
    return Patients(of_case, lineages)
