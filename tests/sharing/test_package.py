"""The packaged bundle under MONAI's own tools, and on a hub that the test serves."""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nibabel as nib
import pytest
import torch
from monai.bundle import ConfigParser, ckpt_export, create_workflow, verify_net_in_out

import monai_gen
from monai_gen.errors import UserError
from monai_gen.exchange.networks import Networks
from monai_gen.weights import ModelFolder
from tests.families import DATA, TOKENS
from tests.support import QUICK, ROOT, command, environment, read_json, relative_error, run_config, run_process


@pytest.fixture(scope="module")
def bundle(quick_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo") / "phantoms_ct"
    run_config("package", model_dir=quick_run, bundle_dir=folder, licence="MIT", authors="<b>Lab</b> #2")
    return folder


def check_zoo_rules(bundle):
    assert all((bundle / name).is_file() for name in ("LICENSE", "models/model.pt", "docs/README.md"))
    config, meta = (str(bundle / "configs" / name) for name in ("inference.json", "metadata.json"))
    metadata = read_json(meta)
    required = "schema monai_version pytorch_version numpy_version required_packages_version task description authors"
    assert {*required.split(), "copyright"} <= set(metadata) and metadata["version"] in metadata["changelog"]
    assert {"bundle_root", "device", "network_def", "inferer", "output_dir"} <= set(read_json(config))
    verify_net_in_out("network_def", meta, config, device="cpu", bundle_root=str(bundle))
    script = str(bundle.parent / "model.ts")
    ckpt_export("network_def", script, str(bundle / "models/model.pt"), meta, config, bundle_root=str(bundle))
    image = torch.rand(1, 1, 8, 24, 16)
    assert torch.allclose(torch.jit.load(script)(image), Networks.of(ModelFolder.open(bundle)).eval()(image), atol=1e-5)
    assert create_workflow(config_file=config, workflow_type="inference").check_properties() == []


def test_it_meets_the_zoos_rules_and_a_plain_parser_builds_it(bundle, quick_run, tmp_path):
    check_zoo_rules(bundle)
    parser = ConfigParser()
    parser.read_config(bundle / "configs/inference.json")
    parser.update({"bundle_root": str(bundle), "output_dir": tmp_path, "num_steps": 2})
    parser.get_parsed_content("network_def").load_state_dict(torch.load(bundle / "models/model.pt", weights_only=True))
    parser.get_parsed_content("evaluator").run()
    assert read_json(tmp_path / "dataset.json")["numTraining"] == 1


def test_its_config_takes_overlays_and_handlers_and_has_the_parts_of_generation(bundle, tmp_path):
    class Counter:
        attached = 0

        def attach(self, engine):
            Counter.attached += 1

    config = read_json(path := bundle / "configs/inference.json")
    overlay = {"inferer": {"_target_": "monai_gen.inferers.Sampler", "num_steps": 1}, "output_size": [8, 16, 8]}
    parser = ConfigParser(config | overlay | {"bundle_root": str(bundle), "output_dir": tmp_path})
    parser["evaluator::val_handlers"] = [{"_target_": Counter}]
    parser.get_parsed_content("run")
    assert Counter.attached and nib.load(next(tmp_path.glob("imagesTr/*"))).shape == (8, 16, 8)
    workflow = create_workflow(config_file=str(path), workflow_type="inference", num_steps=7)
    assert workflow.inferer.num_steps == 7


def test_the_stock_runner_takes_it_from_any_folder_with_flags_and_overlays(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "a#b $c")
    (tmp_path / "mine.json").write_text(json.dumps({"guidance::modality": 2, "output_size": [8, 16, 8]}))
    flags = {"guidance::modality": 3, "num_steps": 2, "output_dir": folder / "pairs"}
    run_process(command([folder / "configs/inference.json", tmp_path / "mine.json"], **flags), cwd=tmp_path)
    (made,) = (nib.load(path).get_fdata() for path in folder.glob("pairs/imagesTr/*"))
    paths = {"bundle_root": str(folder), "output_dir": str(folder / "more")}
    run_config(folder / "configs/inference.json", num_steps=1, **paths)
    assert read_json(folder / "more/dataset.json")["numTraining"] == 1
    expected = monai_gen.load(bundle).generate(num_steps=2, output_size=[8, 16, 8], modality_guidance=3).image
    assert relative_error(made, expected[0]) < 1e-3
    assert read_json(folder / "pairs/dataset.json")["training"][0]["guidance"]["modality"] == 3


def test_other_families_package_too(tmp_path):
    monai_gen.train("autoregressive", output_dir=tmp_path / "run", stages="autoencoder,transformer", **DATA, **TOKENS)
    run_config("package", model_dir=tmp_path / "run", bundle_dir=tmp_path / "tokens")
    check_zoo_rules(tmp_path / "tokens")
    run_config(tmp_path / "tokens/configs/inference.json", output_dir=tmp_path / "out")
    assert "has not been evaluated" in (tmp_path / "tokens/README.md").read_text()


def test_the_card_has_the_figures_and_nothing_of_a_patient(bundle, quick_run):
    card, report = (bundle / "README.md").read_text(), read_json(quick_run / "report.json")
    psnr = report["measures"]["autoencoder"]["figures"]["psnr"]["value"]["value"]
    assert f"| PSNR, dB | {psnr:.1f}" in card and "| Scans | 5 |" in card and "license: mit" in card
    assert r"\<b\>Lab\</b\>" in card and "not for diagnosis" in card
    files = [path for path in bundle.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {"", ".md", ".json", ".conf", ".pt"}
    private = ["phantom_0", str(quick_run), str(ROOT), *ModelFolder.open(quick_run).training_cases.hashes]
    assert "phantom_0" in json.dumps(report)
    assert not [(path.name, text) for path in files for text in private if text.encode() in path.read_bytes()]


def test_another_models_report_a_taken_folder_and_changed_weights_are_refused(bundle, quick_run, tmp_path):
    other = {"model_dir": ROOT / "tests/fixtures/format_1/run", "bundle_dir": tmp_path / "new"}
    with pytest.raises(UserError, match="not a report on the model"):
        run_config("package", report_file=quick_run / "report.json", **other)
    with pytest.raises(UserError, match="not empty"):
        run_config("package", model_dir=quick_run, bundle_dir=bundle)
    torch.save({}, shutil.copytree(bundle, tmp_path / "copy") / "models/model.pt")
    with pytest.raises(UserError, match="checksum"):
        monai_gen.load(tmp_path / "copy").generate()
    assert not (tmp_path / "new").exists()


def test_a_bundle_can_be_fine_tuned(bundle, tmp_path):
    model = monai_gen.train(base_model=bundle, output_dir=tmp_path, stages="controlnet", **QUICK).folder
    for part, same in (("unet", True), ("controlnet", False)):
        before, after = (folder.tensors(part)["conv_in.weight"] for folder in (ModelFolder.open(bundle), model))
        assert torch.equal(before, after) == same


def test_a_model_loads_by_its_hugging_face_name(bundle, tmp_path):
    files = {str(path.relative_to(bundle)): path.read_bytes() for path in bundle.rglob("*") if path.is_file()}
    fetched, commit = set(), "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition(f"/resolve/{commit}/")[2]
            tree = [
                {"type": "file", "path": key, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for key, x in files.items()
            ]
            about = {"id": "lab/ct", "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            body = files[name] if name else json.dumps(tree if "/tree/" in self.path else about).encode()
            fetched.update([name] * bool(name))
            self.send_response(200 if "lab/ct" in self.path else 404)
            for key, value in {
                "Content-Length": len(body),
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": commit,
            }.items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    script = """import monai_gen, torch
torch.save(monai_gen.load('lab/ct').generate(num_steps=2, precision='fp32').image.as_tensor(), 'image.pt')
monai_gen.load('lab/other')"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {key: value for key, value in environment().items() if not key.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        output = run_process([sys.executable, "-c", script], env=env, cwd=tmp_path, check=False).stdout
        server.shutdown()
    assert "UserError: lab/other is no folder here" in output and fetched == {"models/manifest.json", "models/model.pt"}
    expected = monai_gen.load(bundle).generate(num_steps=2, precision="fp32").image
    assert (torch.load(tmp_path / "image.pt") - expected).abs().max() < 0.002
