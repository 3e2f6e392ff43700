"""Host work runs beside the networks. Each overlap is shown by a wait that could not end without it."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from ignite.engine import Events

from monai_gen.data import Volume
from monai_gen.data.training.cache import LatentCache
from monai_gen.engines import SampleGenerator
from monai_gen.errors import UserError
from monai_gen.generation import Synthesizer
from monai_gen.generation.maker import SampleMaker
from monai_gen.generation.requests import mask_cases, requests_from_masks
from monai_gen.generation.sample_folder import SampleFolder
from monai_gen.runner import Workflow
from monai_gen.weights import ModelFolder
from tests.support import QUICK, config_path, read_json, save_nifti, synthesizer_of

PATIENCE = 20


class Log:
    """What has happened, in any thread."""

    def __init__(self):
        self.entries, self._changed = [], threading.Condition()

    def note(self, *entry):
        with self._changed:
            self.entries.append(entry)
            self._changed.notify_all()

    def wait(self, *entry):
        with self._changed:
            assert self._changed.wait_for(lambda: entry in self.entries, PATIENCE), f"{entry} did not happen meanwhile"

    def count(self, kind):
        return sum(entry[0] == kind for entry in self.entries)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("monai_gen")]


@pytest.fixture
def encoder(quick_run, tmp_path):
    run = shutil.copytree(quick_run, tmp_path / "run")
    shutil.rmtree(run / "cache/latents")
    settings = {key: QUICK[key] for key in ("num_phantoms", "phantom_size", "roi_labels", "precision", "device")}
    workflow = Workflow(config_path("encode"), output_dir=run, **settings)
    workflow.initialize()
    return workflow.parser.get_parsed_content("latent_encoder")


def test_scans_are_read_and_latents_written_while_another_is_encoded(encoder, quick_run, monkeypatch):
    log, cache = Log(), encoder.cache
    cases, read, encode, write = cache.data.cases, type(cache.data).network_input, encoder.codec.encode, cache.write
    last = len(cases) - 1

    def reading(data, case):
        log.note("read", cases.index(case))
        return read(data, case)

    def encoding(image):
        index = log.count("encode")
        log.note("encode", index)
        log.wait("read", min(index + 2, last))
        assert log.count("read") <= index + 3 and log.count("written") >= index - 1
        return encode(image)

    def writing(case, *arrays):
        log.wait("encode", min(cases.index(case) + 1, last))
        write(case, *arrays)
        log.note("written")

    monkeypatch.setattr(type(cache.data), "network_input", reading)
    encoder.codec.encode, cache.write = encoding, writing
    encoder.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: engine.state.output["mean"].zero_())
    encoder.add_event_handler(Events.COMPLETED, lambda: cache.require(cases))
    encoder.run()
    assert log.count("read") == len(cases) == 6 and not our_threads()
    for case in cases:
        (before,) = quick_run.glob(f"cache/latents/*/{cache.path(case).name}")
        assert cache.path(case).read_bytes() == before.read_bytes()


def test_an_unreadable_scan_is_named_in_its_turn_and_earlier_latents_are_kept(encoder):
    cache: LatentCache = encoder.cache
    cases = cache.data.cases
    cases[3].images[0].write_bytes(b"damaged")
    with pytest.raises(UserError, match=cases[3].images[0].name):
        encoder.run()
    assert [cache.has(case) for case in cases] == [True] * 3 + [False] * 3 and not our_threads()


def test_a_latent_that_cannot_be_written_fails_the_run_even_if_it_is_the_last(encoder):
    encode, cases = encoder.codec.encode, encoder.cache.data.cases
    encoder.codec.encode = lambda image: [x / (encoder.state.iteration < len(cases)) for x in encode(image)]
    with pytest.raises(UserError, match=f"{cases[-1].files[0].name} is not finite"):
        encoder.run()


@pytest.fixture(scope="module")
def making(quick_run):
    model = ModelFolder(quick_run / "model")
    synthesizer = synthesizer_of(model, num_steps=1, precision="fp32", device="cpu")
    return {"synthesizer": synthesizer, "manifest": model.manifest}


@pytest.fixture
def requests(tmp_path):
    mask = np.ones((8, 8, 8), np.uint8)
    mask[2:5, 2:6, 3:6] = 2
    return requests_from_masks(mask_cases(save_nifti(tmp_path / "m.nii", mask)), 6)


def generator_of(making, requests, folder, **options):
    engine, outputs = SampleGenerator(**making, requests=requests, folder=SampleFolder(folder), **options), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: outputs.append((e.state.batch, e.state.output)))
    return engine, outputs


def test_loading_checking_and_several_writes_run_beside_sampling(making, requests, tmp_path, monkeypatch):
    log, writers, write = Log(), threading.Barrier(3, timeout=PATIENCE), SampleFolder.write

    def loading(request):
        def load():
            log.note("load", request.index)
            return request.load()

        return replace(request, load=load)

    def sampling(self, mask, *, noise, **options):
        index = noise[2]
        log.note("sample", index)
        log.wait("load", min(index + 1, 5))
        assert threading.current_thread() is threading.main_thread() and log.count("load") <= index + 2
        assert log.count("written") >= index - 4
        return Volume(np.full(mask.array.shape, index, np.float32), mask.affine)

    def checking(image, modality):
        log.wait("sample", min(image.array.max() + 1, 5))
        return []

    def writing(self, *arguments):
        writers.wait()
        write(self, *arguments)
        log.note("written")

    monkeypatch.setattr(Synthesizer, "__call__", sampling)
    monkeypatch.setattr(SampleFolder, "write", writing)
    generator_of(making, [loading(request) for request in requests], tmp_path / "out", withhold=checking)[0].run()
    assert read_json(tmp_path / "out/dataset.json")["numTraining"] == log.count("load") == 6 and not our_threads()


def test_samples_retries_and_outputs_are_those_of_one_request_at_a_time(making, requests, tmp_path):
    def withhold(image, modality):
        return ["it is odd"] * (int(abs(image.array.sum()) * 7) % 3 > 0)

    expected = [SampleMaker(**making, withhold=withhold).make(request) for request in requests]
    assert len({made.record["attempts"] for made in expected}) > 1
    engine, outputs = generator_of(making, requests, tmp_path / "out", withhold=withhold)
    engine.run()
    for request, made, (batch, output) in zip(requests, expected, outputs, strict=True):
        assert batch is request and (output["name"], output["record"]) == (made.name, made.record)
        assert np.array_equal(output["image"].array, made.image.array)
        assert (tmp_path / f"out/imagesTr/{made.name}.nii.gz").exists() != made.rejected


@pytest.mark.parametrize("prefetch", [True, False])
def test_a_later_requests_error_costs_no_finished_sample(prefetch, making, requests, tmp_path):
    threads = []

    def failing():
        threads.append(threading.current_thread())
        raise UserError("This mask is damaged.")

    broken = [*requests[:2], replace(requests[2], load=failing, prefetch=prefetch), *requests[3:]]
    engine, outputs = generator_of(making, broken, tmp_path / "out", withhold=lambda *_: [])
    with pytest.raises(UserError, match="damaged"):
        engine.run()
    assert [thread is threading.main_thread() for thread in threads] == [not prefetch]
    assert len(outputs) == len(list(tmp_path.glob("out/records/samples/*"))) == 2 and not our_threads()
    engine, outputs = generator_of(making, requests, tmp_path / "out", withhold=lambda *_: [])
    engine.run()
    assert [request.index for request, _ in outputs] == [2, 3, 4, 5]


def test_a_handler_that_stops_the_run_leaves_only_the_samples_it_saw(making, requests, tmp_path):
    engine, outputs = generator_of(making, requests, tmp_path / "out", withhold=lambda *_: [])
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: engine.terminate())
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: list(engine.data_loader))
    engine.run()
    assert read_json(tmp_path / "out/dataset.json")["numTraining"] == len(outputs) == 2
