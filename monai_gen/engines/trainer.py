"""The base trainer: it owns the iteration and the state to save."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, Trainer, Workflow
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monai_gen import distributed
from monai_gen.engines.amp import precision_with_amp
from monai_gen.engines.batches import Batch, batch_to_device, prepared_batch
from monai_gen.engines.faults import FaultLog
from monai_gen.engines.noise import NoiseAhead
from monai_gen.engines.optimizer_step import OptimizerStep
from monai_gen.engines.steps import PROGRESS, CountsSteps
from monai_gen.errors import UserError
from monai_gen.networks.tuning.fast import to_device
from monai_gen.utils.devices import (
    autocast,
    choose_device,
    resolve_device,
    resolve_precision,
    reusing_freed_memory,
    send,
    uploads_in_background,
    without_cudnn_attention,
)
from monai_gen.utils.internals import settle_buckets
from monai_gen.utils.seeding import seeded, torch_generator
from monai_gen.utils.tf32 import without_tf32

logger = logging.getLogger(__name__)

# PyTorch stops compiling a function after 8, and the stages of a pipeline share theirs.
_MOST_GRAPHS = 32


class BaseTrainer(CountsSteps, Trainer):
    """A ``monai.engines.Trainer`` for generative models. A model family overrides ``forward`` and ``losses``.

    An iteration is one batch; a *step* is one attempted update, of ``accumulation_steps`` batches. ``state_dict``
    holds all that resuming needs, so a checkpoint of ``{"trainer": trainer}`` is complete.

    Args:
        network: what is trained. Call it as ``self.model``, which adds data parallelism and compilation.
        optimizer: a PyTorch optimiser, or an ``OptimizerStep`` for accumulation, clipping, a schedule and an EMA.
        train_data_loader: gives batches as dictionaries, and has a length.
        max_steps, max_epochs: the length of the run; give one of them.
        device: by default CUDA, then MPS, then the CPU.
        precision: ``fp32``, ``bf16``, ``fp16``, or ``auto`` for the fastest that the device computes in.
        amp, amp_kwargs: MONAI's way to choose ``precision``. Of ``amp_kwargs``, only ``dtype`` is taken.
        seed: the seed of the noise. None leaves it to PyTorch's global generator, and resuming is then not exact.
        max_bad_steps: this many steps in a row with a loss or gradient that is not finite end the run.
        compile, compile_kwargs: run the networks through ``torch.compile``, with these arguments. Each shape of
            batch gets a graph of its own. ``{"mode": "reduce-overhead"}`` asks for CUDA graphs.
        non_blocking: upload batches in the background; by default wherever that is safe.
        loss_terms: more terms by name, each a function of (batch, output) that gives what ``losses`` gives for one.
        prepare_batch, key_train_metric, additional_metrics, train_handlers: as in MONAI's trainers. Lists of handlers
            may nest, and may hold None.
        workflow_options: ``epoch_length``, ``iteration_update``, ``postprocessing``, ``decollate`` and the other
            arguments of MONAI's ``Workflow``.

    Example::

        class Regression(BaseTrainer):
            def forward(self, batch):
                return {"image": batch["image"], "label": batch["label"], "pred": self.model(batch["image"])}

            def losses(self, batch, output):
                return {"l1": (output["pred"].float() - output["label"]).abs().mean()}

        Regression(network=network, optimizer=optimizer, train_data_loader=loader, max_steps=1000).run()
    """

    def __init__(
        self,
        *,
        network: nn.Module,
        optimizer: Optimizer | OptimizerStep,
        train_data_loader: Iterable,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        amp: bool | None = None,
        amp_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = 0,
        max_bad_steps: int = 10,
        compile: bool = False,
        compile_kwargs: Mapping[str, Any] | None = None,
        loss_terms: Mapping[str, Callable[[Batch, dict[str, Any]], Tensor]] | None = None,
        non_blocking: bool | None = None,
        prepare_batch: Callable = batch_to_device,
        key_train_metric: Mapping[str, Any] | None = None,
        additional_metrics: Mapping[str, Any] | None = None,
        train_handlers: Iterable | None = None,
        **workflow_options: Any,
    ) -> None:
        left_to_us, device = device in (None, "auto"), resolve_device(device)
        precision = precision_with_amp(precision, amp, amp_kwargs, device)
        if left_to_us:
            device, precision = choose_device(device, precision)
        non_blocking = uploads_in_background(device) if non_blocking is None else non_blocking
        super().__init__(
            device,
            max_epochs or 1,
            train_data_loader,
            non_blocking=non_blocking,
            prepare_batch=prepare_batch,
            **workflow_options,
        )
        if (max_steps is None) == (max_epochs is None) or not self.state.epoch_length:
            raise UserError("A trainer needs one of max_steps and max_epochs, and a loader with a length above zero.")
        self.precision, self.seed, self.compile = resolve_precision(precision, device), seed, compile
        self.compile_kwargs = {"dynamic": False, **(compile_kwargs or {})}
        self.components: dict[str, Any] = {}
        self.loss_terms = dict(loss_terms or {})
        nn.ModuleList(term for term in self.loss_terms.values() if isinstance(term, nn.Module)).to(device)
        self.chosen_weights: Mapping[str, Tensor] | None = None
        self._last_weights: dict[str, Tensor] | None = None  # Set while the network has its final ones instead.
        self._kept_states: dict[str, Any] = {}
        self.optimizer_steps: list[OptimizerStep] = []
        self._parallel: list[DistributedDataParallel] = []
        self.network = network
        self.model, self.optimizer_step = self.add_network("network", network, optimizer)
        self.optimizer = self.optimizer_step.optimizer
        self.faults, self._noise = FaultLog(max_bad_steps), NoiseAhead()
        self._count_steps(max_steps, max_epochs)
        if prepare_batch is batch_to_device and hasattr(train_data_loader, "feed"):
            train_data_loader.feed(device)
        self._attach(key_train_metric, additional_metrics, train_handlers)

    def add_network(
        self, name: str, network: nn.Module, optimizer: Optimizer | OptimizerStep
    ) -> tuple[Any, OptimizerStep]:
        """Move a network to the device and have it saved with its optimiser. Returns what to call, and its step."""
        device = self.state.device
        model: Any = to_device(network, device)
        if self.compile and hasattr(network, "compile_parts"):
            model.compile_parts(self.compiled)
        else:
            model = self.compiled(model)
        step = optimizer if isinstance(optimizer, OptimizerStep) else OptimizerStep(optimizer)
        step.bind(device, loss_scaling=self.precision == "fp16")
        self.components |= {name: network, f"{name}_optimizer": step}
        self.optimizer_steps.append(step)
        if distributed.world_size() > 1:
            devices = [device] if device.type == "cuda" else None
            model = DistributedDataParallel(model, devices, broadcast_buffers=False, gradient_as_bucket_view=True)
            settle_buckets(model)
            self._parallel.append(model)
        return model, step

    def compiled(self, function: Callable) -> Callable:
        """A network or function through ``torch.compile`` if ``compile`` is set, and otherwise as it is."""
        return torch.compile(function, **self.compile_kwargs) if self.compile else function

    def keep_state(self, name: str, holder: Any) -> None:
        """Have a handler's ``state_dict`` saved with the trainer's. A checkpoint without it still loads."""
        self._kept_states[name] = holder

    def averaged_weights(self) -> dict[str, Tensor]:
        """A copy of the network's state on the CPU, with the EMA's weights."""
        with self.optimizer_step.averaged():
            return self._copy_of_weights()

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {key: value.to("cpu", copy=True) for key, value in self.network.state_dict().items()}

    @contextmanager
    def final_weights(self) -> Iterator[None]:
        """Within the block the network has the weights to store: ``chosen_weights`` if set, or else the EMA's."""
        last = None if self.chosen_weights is None else self.averaged_weights()
        with self.optimizer_step.averaged():
            try:
                if self.chosen_weights is not None:
                    self.network.load_state_dict(self.chosen_weights)
                yield
            finally:
                if last is not None:
                    self.network.load_state_dict(last)

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Run the network, under autocast. Returns ``state.output``, with ``image``, ``label`` and ``pred``."""
        raise NotImplementedError

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        """The weighted terms of the loss by name, each a scalar or one value for each sample, in float32."""
        raise NotImplementedError

    def backward(self, batch: Batch, output: dict[str, Any]) -> None:
        self.optimizer_step.backward(output["loss"], len(output["image"]))

    def generators(self, purpose: str, count: int) -> list[torch.Generator | None]:
        """A generator for each sample of the batch, keyed by the seed, the step and its place in the global batch."""
        if self.seed is None:
            return [None] * count
        return [torch_generator(*key) for key in self._keys(purpose, count)]

    def _keys(self, purpose: str, count: int, *, following: bool = False) -> list[tuple]:
        """The key of each sample of this batch, or of the following one."""
        step, first = self.state.step, self.state.samples_in_step
        if following:
            step, first = (step + 1, 0) if self._ends_step() else (step, first + count * distributed.world_size())
        return [(self.seed, purpose, step, first + distributed.rank() * count + index) for index in range(count)]

    def random_like(self, purpose: str, tensor: Tensor) -> Tensor:
        """Standard normal float32 noise that does not depend on the batch size, the device or the number of ranks."""
        if self.seed is None:
            return send(torch.stack([torch.randn(tensor.shape[1:]) for _ in tensor]), tensor.device)
        keys, following = (self._keys(purpose, len(tensor), following=is_next) for is_next in (False, True))
        return self._noise.draw(purpose, tensor, keys, following=following)

    def uniform(self, purpose: str, count: int) -> Tensor:
        """A number in 0-1 for each sample, on the CPU."""
        return torch.stack([torch.rand((), generator=generator) for generator in self.generators(purpose, count)])

    def dropped(self, rates: Mapping[str, float], count: int) -> dict[str, list[bool]]:
        """For each conditioner, the samples that get its null value."""
        return {name: (self.uniform(f"drop {name}", count) < rate).tolist() for name, rate in rates.items() if rate}

    def autocast(self) -> AbstractContextManager:
        return autocast(self.precision, self.state.device)

    def _iteration(self, engine: Workflow, batchdata: Any) -> Any:
        state = engine.state
        batch = prepared_batch(engine, batchdata)
        ends_step = self._ends_step()
        self.network.train()
        if self.compile:
            torch.compiler.cudagraph_mark_step_begin()
        with self._iteration_context(ends_step):
            with self.autocast():
                state.output = self.forward(batch)
            engine.fire_event(IterationEvents.FORWARD_COMPLETED)
            terms = self._all_terms(batch, state.output)
            state.output["loss"] = sum(term.mean() for term in terms.values())
            state.output |= {f"{name}_loss": term.detach().mean() for name, term in terms.items()}
            zeros = state.output["loss"].new_zeros(len(state.output["image"]))
            state.output["sample_loss"] = sum((term.detach() for term in terms.values()), zeros)
            self.faults.observe(batch.get("case"), terms)
            engine.fire_event(IterationEvents.LOSS_COMPLETED)
            self.backward(batch, state.output)
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        if ends_step:
            self.faults.conclude(state.step + 1, [step.step() for step in self.optimizer_steps if step.has_gradients])
            if state.step + 1 >= self.max_steps:
                self.faults.review()
        state.output = {
            key: value.detach() if isinstance(value, Tensor) else value for key, value in state.output.items()
        }
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return state.output

    def _all_terms(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        terms = self.losses(batch, output)
        for name, term in self.loss_terms.items():
            value = term(batch, output)
            if name in terms or value.shape not in ((), (len(output["image"]),)):
                raise UserError(
                    f"The loss term '{name}' needs a name of its own, and one value in all or for each sample."
                )
            terms[name] = value
        return terms

    def _iteration_context(self, ends_step: bool) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(without_tf32(self.state.device))  # For the losses and the backward pass too.
        key = (self.seed, "iteration", self.state.step, self.state.batches_in_step, distributed.rank())
        stack.enter_context(nullcontext() if self.seed is None else seeded(*key, device=self.state.device))
        for model in () if ends_step else self._parallel:
            stack.enter_context(model.no_sync())
        return stack

    def run(self) -> None:  # type: ignore[override]
        """Train until ``max_steps``. A finished trainer trains no further, and only fires ``COMPLETED``.

        The network is left with its ``final_weights``. A checkpoint, or a longer run, goes on from the last ones.
        """
        if self._last_weights is not None:
            self.network.load_state_dict(self._last_weights)
            self._last_weights = None
        if self.finished:
            logger.info("All %d steps are already done.", self.max_steps)
            self.fire_event(Events.COMPLETED)
        else:
            self._train()
        if self.chosen_weights is not None or self.optimizer_step.ema_decay:
            self._last_weights = self._copy_of_weights()
            self.network.load_state_dict(self.chosen_weights or self.averaged_weights())

    def _train(self) -> None:
        room = torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS) if self.compile else nullcontext()  # type: ignore[attr-defined]
        with self._from_current_step(), room, reusing_freed_memory(self.state.device), without_cudnn_attention():
            try:
                Workflow.run(self)  # Trainer.run would replace the scaler.
            finally:
                self._noise.close()
                getattr(self.data_loader, "close", lambda: None)()

    def state_dict(self) -> Any:
        progress = {key: getattr(self.state, key) for key in (*PROGRESS, *self.state_dict_user_keys)}
        parts = {name: component.state_dict() for name, component in self.components.items()}
        parts["network"] = self._last_weights or parts["network"]
        kept = {name: holder.state_dict() for name, holder in self._kept_states.items()}
        return {"progress": progress, "bad_steps": self.faults.in_a_row(), **parts, **kept}

    def load_state_dict(self, state_dict: Mapping) -> None:
        self._last_weights = None
        for name, component in self.components.items():
            component.load_state_dict(state_dict[name])
        for name in self._kept_states.keys() & state_dict.keys():
            self._kept_states[name].load_state_dict(state_dict[name])
        for key, value in state_dict["progress"].items():
            setattr(self.state, key, value)
        self.faults.restart(state_dict["bad_steps"])
        self._move_to_step()
