"""The examples in the README and the docs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from fire.parser import DefaultParseValue
from monai.bundle import ConfigWorkflow

from monai_gen.runner import settings
from monai_gen.runner.settings import SETTING_TYPES
from tests.support import QUICK, ROOT, run_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands():
    for line in "\n".join(blocks("bash")).replace("\\\n", " ").splitlines():
        line = line.replace(
            "./demo.sh", "monai.bundle run --config_file bundles/latent_diffusion/configs/pipeline.yaml"
        )
        if "monai.bundle run" in line:
            yield shlex.split(line.partition("monai.bundle run")[2], comments=True)


@pytest.mark.parametrize("words", list(commands()), ids=lambda words: Path(words[1]).stem)
def test_commands_name_real_configs_and_valid_settings(words, monkeypatch):
    monkeypatch.setattr(settings, "_MUST_EXIST", ())
    flags = {
        name.removeprefix("--"): DefaultParseValue(value) for name, value in zip(words[::2], words[1::2], strict=True)
    }
    files = [str(ROOT / name) for name in re.findall(r"bundles/[\w/.]+", str(flags.pop("config_file")))]
    workflow = ConfigWorkflow(files, logging_file=False, **flags)
    workflow.initialize()
    assert set(flags) <= set(SETTING_TYPES)


@pytest.mark.parametrize("source", blocks("python"))
def test_python_examples_run(source, quick_run, tmp_path, monkeypatch):
    shutil.copytree(quick_run, tmp_path / "output")
    monkeypatch.chdir(tmp_path)
    exec(source, {"__name__": "example"})


@pytest.mark.parametrize("source", blocks("yaml"))
def test_overlay_examples_run(source, tmp_path):
    (tmp_path / "mine.yaml").write_text(source)
    run_config("pipeline", tmp_path / "mine.yaml", output_dir=tmp_path / "run", **QUICK)
    assert (tmp_path / "run/samples/dataset.json").exists()


def test_every_setting_is_documented_and_every_link_leads_somewhere():
    assert set(SETTING_TYPES) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text()))
    links = [
        page.parent / target for page in PAGES for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links and not [link for link in links if not link.exists()]
