"""A user's text stays text, from a flag and from Python."""

from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from monai.bundle import ConfigParser

from monai_gen.runner import resolve
from tests.support import command, read_json, run_process

TEXT = st.text(
    st.sampled_from("$@%#:'\"\\{}[](),. 01ae_-é肝") | st.characters(codec="utf-8", min_codepoint=32), min_size=1
)
KEYS = ("text", "covariate_values", "label_names", "output_dir", "roi_labels")
FEW = dict.fromkeys(KEYS) | {
    "covariate_values": {},
    "output_dir": "o",
    "roi_labels": [],
    "run": [f"@{key}" for key in KEYS],
}


def parsed(overrides, flags=None):
    """As a run reads them: it resolves once more when it starts."""
    parser = ConfigParser(resolve(resolve(FEW, None if flags else overrides, flags=flags)))
    return {key: parser.get_parsed_content(key) for key in overrides}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(TEXT)
@example("$6*7")
@example("@seed")
@example("%50 stenosis")
@example("lesion #2")
@example("none")
@example("{'a': 1}")
@example("_target_")
@example("1e3")
def test_any_text_survives_as_a_prompt_a_label_name_a_covariate_and_a_path(text):
    values = {"text": text, "covariate_values": {text: text}, "label_names": {1: text}, "output_dir": f"{text}x"}
    wanted = values | {"output_dir": Path(f"{text}x")}
    if text.startswith("~"):
        del values["output_dir"], wanted["output_dir"]
    assert parsed(values) == wanted
    flags = {key: value if isinstance(value, str) else repr(value) for key, value in values.items()}
    assert parsed(values, flags) == wanted | ({"text": None} if text in ("null", "None") else {})


@pytest.mark.parametrize(
    ("flag", "wanted"),
    [
        ("lesion #2", ["lesion #2"]),
        ("liver,lesion #2", ["liver", "lesion #2"]),
        ("['a, b', '#3']", ["a, b", "#3"]),
        ("1,2", [1, 2]),
        ("$6*7", ["$6*7"]),
    ],
)
def test_labels_by_name_in_a_flag(flag, wanted):
    assert parsed(["roi_labels"], {"roi_labels": flag}) == {"roi_labels": wanted}


@pytest.mark.parametrize(
    ("runner", "folder"),
    [
        pytest.param(["run"], "$6*7 @seed #2", marks=pytest.mark.slow),
        pytest.param(["run_workflow", "monai_gen.runner.Workflow"], "%50 #2", marks=pytest.mark.slow),
    ],
)
def test_the_command_line_writes_where_it_is_told(runner, folder, quick_run, tmp_path):
    words = command("generate", model_dir=quick_run, output_dir=folder, num_steps=1, seed="$2+1")
    run_process([*words[:3], *runner, *words[4:]], cwd=tmp_path)
    assert read_json(tmp_path / folder / "dataset.json")["training"][0]["seed"] == 3
