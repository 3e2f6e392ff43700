"""Every row of a list is a case or is named, and tables of labels are read as they were meant."""

import csv
import io
import json
import logging
import tempfile
from pathlib import Path
from unittest import TestCase

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from monai_gen.data import read_data_list
from monai_gen.data.labels.label_tables import parse_label_names, read_label_names
from monai_gen.data.labels.names import label_ids
from monai_gen.errors import UserError

SIGNS = st.sampled_from("$@%#:;,|'\"\\{}[](). ~01ae_-é肝")
TEXT = st.text(SIGNS | st.characters(codec="utf-8", categories=["L", "N", "P", "S"]), min_size=1, max_size=12)
TEXT = TEXT.map(str.strip).filter(bool)
STEMS = TEXT.filter(lambda text: "/" not in text)
checked = settings(max_examples=200, deadline=None, derandomize=True)


def listed(folder, content, *files, name="list.csv"):
    for file in files:
        (folder / file).touch()
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data_list(folder / name, modality="ct")


def written(rows, form):
    if form == "json":
        return json.dumps(rows, ensure_ascii=False)
    if form == "yaml":
        return yaml.safe_dump(rows, allow_unicode=True)
    writer = csv.DictWriter(stream := io.StringIO(), list(rows[0]), delimiter=form)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


@checked
@given(
    st.dictionaries(STEMS, TEXT, min_size=1, max_size=5),
    st.sampled_from(["json", "yaml", ",", ";", "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
@example({"#1": "#2", "$6*7": "@seed", "%50": "a\nb", "A": "007", "a": "no"}, ",", "utf-8", True)
def test_any_text_survives_as_a_path_a_column_and_a_distinct_case(notes, form, encoding, note_first):
    rows = [{"image": f"{stem}.nii", "note": note} for stem, note in notes.items()]
    rows = [dict(reversed(row.items())) for row in rows] if note_first else rows
    with tempfile.TemporaryDirectory() as folder:
        name = f"list.{form if form.isalpha() else 'csv'}"
        found = listed(Path(folder), written(rows, form).encode(encoding), *(row["image"] for row in rows), name=name)
    assert not found.problems
    assert {case.images[0].name: case.fields["note"] for case in found.cases} == {r["image"]: r["note"] for r in rows}
    names = {case.name.lower() for case in found.cases}
    assert len(names) == len(rows) and not any("/" in name or name.startswith(".") for name in names)


@checked
@given(st.lists(st.tuples(st.sampled_from(["", "", "#", '"', " "]), st.text(',;"# a\n', max_size=5)), min_size=1))
@example([("", '"open'), ("", "b"), ("", 'c"')])
def test_cases_in_equal_cases_out_for_any_table_that_is_accepted(lines):
    files = [f"scan{number}.nii" for number in range(len(lines))]
    text = "image,note\n" + "".join(f"{start}{file},{note}\n" for file, (start, note) in zip(files, lines, strict=True))
    with tempfile.TemporaryDirectory() as folder, TestCase().assertLogs("monai_gen", "WARNING") as said:
        logging.getLogger("monai_gen").warning("Reading")
        try:
            found = listed(Path(folder), text, *files)
        except UserError as error:
            assert "list.csv" in str(error) or "only once" in str(error)
            return
        # The check refuses a list with a faulty row, or with a file that is missing.
        if not found.problems and all(case.images[0].exists() for case in found.cases):
            cases = {case.images[0].name for case in found.cases}
            assert all(file in cases or file in "".join(said.output) for file in files)


def test_a_row_that_starts_with_a_hash_is_a_case_if_its_file_exists(tmp_path, log):
    found = listed(tmp_path, 'image,site\n#1.nii,a\n"#2.nii",b\n#old.nii,c\n', "#1.nii", "#2.nii", "old.nii")
    assert [case.images[0].name for case in found.cases] == ["#1.nii", "#2.nii"] and "#old.nii" in log.text


@pytest.mark.parametrize("last", ["c.nii,z", 'c.nii,5"'])
def test_an_unclosed_quote_is_refused_by_its_line(last, tmp_path):
    with pytest.raises(UserError, match="line 2, opens a quote"):
        listed(tmp_path, f'image,note\na.nii,"x\nb.nii,y\n{last}\n')


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Москва", "cp1251"), ("Москва", "utf-16"), ("Zürich", "cp1252"), ("São Paulo", "cp1252")],
)
def test_other_encodings(word, encoding, tmp_path):
    (case,) = listed(tmp_path, f"image,site\na.nii,{word}\n".encode(encoding)).cases
    assert case.fields == {"site": word}


def test_an_encoding_that_is_not_read_is_refused(tmp_path):
    with pytest.raises(UserError, match="list.csv .* Save it as UTF-8"):
        listed(tmp_path, "image,site\na.nii,ภาษาไทย\n".encode("cp874"))


def test_a_list_behind_a_link_names_the_files_that_the_system_would_open(tmp_path):
    for folder in ("store/lists", "store/d", "d"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "store/lists")
    (tmp_path / "d/x.nii").touch()
    (case,) = listed(tmp_path / "link", "image\n../d/x.nii\n", "../d/x.nii").cases
    assert case.images[0].samefile(tmp_path / "store/d/x.nii")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "label,name\n1,liver\n4,spleen\n"),
        ("a.csv", "Name;ID\nliver;1\nspleen;4\n"),
        ("a.csv", "1,liver\n4,spleen\n"),
        ("a.json", '[{"id": 1, "name": "liver"}, {"id": 4, "name": "spleen"}]'),
        ("a.json", '{"labels": {"liver": 1, "spleen": 4}}'),
        ("a.yaml", "1: liver\n4: spleen\n"),
        ("a.txt", '# ITK-SnAP\n  1  255 0 0  1 1 1  "liver"\n  4  0 255 0  1 1 1  "spleen"\n'),
        ("a.ctbl", "# Color table\n1 liver 1 2 3 255\n4 spleen 4 5 6 255\n"),
    ],
)
def test_label_tables_keep_their_ids(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read_label_names(tmp_path / name) == {1: "liver", 4: "spleen"}


@checked
@given(st.lists(TEXT, min_size=1, max_size=4, unique=True), st.sampled_from(["json", "yaml", ","]))
@example(["HER2- tumour", "HER2+ tumour", ">=3mm", "<3mm"], ",")
@example(["2", "1"], "json")
def test_any_text_survives_as_a_label_name_and_finds_its_own_label(names, form):
    table = dict(enumerate(names, start=1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"labels.{form if form.isalpha() else 'csv'}"
        path.write_text(written([{"id": label, "name": name} for label, name in table.items()], form), "utf-8")
        assert read_label_names(path) == table
    assert label_ids(names, table, setting="roi_labels") == list(table)


def test_a_list_of_names_must_start_with_the_background():
    assert parse_label_names(["Background", "liver"], "a.json") == {0: "Background", 1: "liver"}
    with pytest.raises(UserError, match="'liver' is not the background"):
        parse_label_names(["liver", "tumour"], "a.json")


def test_a_loose_name_is_found_unless_it_is_ambiguous_or_has_another_sign():
    names = {1: "Left Kidney", 2: "HER2- tumour", 3: "node_a", 4: "node a"}
    assert label_ids(["kidney_left"], names, setting="roi_labels") == [1]
    for name, cause in (("HER2+ tumour", "no label's name"), ("a node", "could be any of")):
        with pytest.raises(UserError, match=cause):
            label_ids([name], names, setting="roi_labels")


@pytest.mark.parametrize(
    "text", ["a: &a [*a]", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))]
)
def test_endless_yaml_is_refused(text, tmp_path):
    with pytest.raises(UserError, match="list.yaml (has over|is not valid)"):
        listed(tmp_path, text, name="list.yaml")
