import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.support import QUICK, ROOT, command, environment, run_process


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_main_job(source, tmp_path):
    project = tmp_path / "project"
    for name in ("monai_gen", "bundles"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run_process([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project])
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run_process(["git", *words.split()], cwd=project)
        requirement = f"git+{project.as_uri()}"
    # A plain path entry lends the dependencies without this checkout's editable install.
    venv.create(tmp_path / "env")
    python, env = (
        tmp_path / "env/bin/python",
        {key: value for key, value in environment().items() if key != "PYTHONPATH"},
    )
    packages = next((tmp_path / "env/lib").glob("*/site-packages"))
    run_process(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement], env=env, cwd=tmp_path
    )
    (packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))
    shutil.rmtree(project)

    listing = subprocess.check_output([python.with_name("monai-gen"), "list"], text=True, env=env, cwd=tmp_path)
    assert listing.split() == [
        word
        for name in ("autoregressive", "few_labels", "inpainting", "latent_diffusion", "maisi", "translation")
        for word in (name, str(packages / "monai_gen/bundles" / name))
    ]
    run_process([python.with_name("monai-gen"), "copy", "latent_diffusion", "mine"], env=env, cwd=tmp_path)
    output = run_process(
        command(tmp_path / "mine/configs/pipeline.yaml", python=python, **QUICK), env=env, cwd=tmp_path
    ).stdout
    assert output.splitlines()[-1] == "Contact sheet: output/samples/contact_sheet.png"
    assert len(list(tmp_path.glob("output/samples/*Tr/*.nii.gz"))) == 2
