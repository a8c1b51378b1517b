"""One hospital's side of a study, in the order in which it happens.

Every request comes in through `handle`, and every reply leaves through it, after it is logged. `resources`
applies the site's policy and reads its data, `step` trains, `scoring` counts, and `store` keeps the state.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from silonorm.core.errors import DataError, RunError, SilonormError
from silonorm.data.dataset import Split
from silonorm.data.site_file import SiteFile, read_site_file
from silonorm.federation.protocol.messages import (
    Answer,
    Evaluate,
    Failed,
    Message,
    Prepare,
    Ready,
    Request,
    Scored,
    Train,
    Trained,
)
from silonorm.federation.site import scoring
from silonorm.federation.site.drift import measure_drift
from silonorm.federation.site.exchanges import Exchanges
from silonorm.federation.site.protection import round_charge
from silonorm.federation.site.resources import SharedResources, SiteResources, gather_resources
from silonorm.federation.site.step import AskServer, SiteStep
from silonorm.federation.site.store import SiteStore
from silonorm.methods.base import Exchanging, Method
from silonorm.methods.records import Broadcast
from silonorm.privacy.budget import Budget
from silonorm.study import Study
from silonorm.training.devices import threads
from silonorm.training.loop import Diverged
from silonorm.version import VERSION


class Site:
    def __init__(
        self,
        study: Study,
        name: str,
        folder: Path,
        *,
        site_file: Path | None = None,
        simulated: bool,
        shared: SharedResources | None = None,
        check_engine: Callable[[Method], None] = lambda method: None,
    ) -> None:
        """`simulated` means the researcher's own machine. A real site's file may name another `folder`."""
        self._study = study
        self._name = name
        self._store = SiteStore(folder, name, remember=shared is None)
        self._site_file_path = site_file
        self._simulated = simulated
        self._check_engine = check_engine
        self._shared = shared or SharedResources(study)
        self._fingerprint, self._threads = study.fingerprint(), study.threads
        self._exchanges = Exchanges(self._train)

    def handle(self, request: Message) -> Message:
        """Never raises: an error is written to the site's own log, and the reply says what may be shared."""
        try:
            with threads(self._threads):
                reply = self._dispatch(request)
            self._store.log_sent(reply)
        except Exception as error:
            self.abandon_round()
            self._store.log_error(error)
            cause = self._shareable_cause(error)
            reply = Message(Failed(**request.echo, cause=cause, diverged=isinstance(error, Diverged)))
            with suppress(SilonormError):
                self._store.log_sent(reply)
        return reply

    def abandon_round(self) -> None:
        self._exchanges.abandon()

    def _dispatch(self, request: Message) -> Message:
        header = request.header
        if not isinstance(header, Prepare | Train | Answer | Evaluate):
            raise RunError(f"it was sent a {header.kind} message, which is not a request.")
        self._require_same_study(header)
        if not isinstance(header, Prepare) and header.data not in (None, self._data_digest(header)):
            raise RunError("its data have changed since the study began. Stop the job, and resume it.")
        if isinstance(header, Answer):
            return self._exchanges.go_on(request, header, self._store.folder / "round")
        self.abandon_round()
        if isinstance(header, Prepare):
            return self._prepare(request, header)
        if isinstance(header, Evaluate):
            return self._evaluate(request, header)
        if isinstance(self._resources.method, Exchanging) and self._resources.method.plan().besides:
            return self._exchanges.start(request, header, self._store.folder / "round")
        return self._train(request)

    def _require_same_study(self, request: Request) -> None:
        if self._site_file and self._site_file.output and not self._simulated:
            self._store.folder = self._site_file.output / self._study.name
        if request.version != VERSION:
            raise RunError(f"it runs silonorm {VERSION} and the server {request.version}. Install the same.")
        if request.fingerprint != self._fingerprint:
            raise RunError("its copy of the study differs from the server's. Write the job again.")
        if self._name not in self._study.site_names:
            raise RunError(f"the study has no site named {self._name}.")

    def _prepare(self, request: Message, header: Prepare) -> Message:
        resources, data = self._resources, self._resources.data
        self._check_engine(resources.method)
        self._store.join(header)
        self._store.load(header, resources.method)
        affordable = wanted = self._study.rounds - header.round
        if privacy := self._study.privacy:
            with resources.workbench(header.round + 1) as bench:
                affordable = self._budget(header).affordable_rounds(round_charge(privacy, bench), wanted)
        splits: dict[Any, Split] = {"train": data.train, "validation": data.validation, "test": data.test}
        return Message(
            Ready(
                **request.echo,
                classes=list(data.classes),
                image_shape=list(data.image_shape),
                images=data.preprocessing or self._study.images,
                model_layout=resources.setup.roles.layout_digest,
                class_counts={name: split.class_counts(len(data.classes)) for name, split in splits.items()},
                data=self._data_digest(header),
                epsilon=self._epsilon(header),
                affordable_rounds=None if affordable == wanted else affordable,
            )
        )

    def _train(self, request: Message, ask_server: AskServer | None = None) -> Message:
        header, method, privacy = request.header, self._resources.method, self._study.privacy
        assert isinstance(header, Train)
        kept = self._store.load(header, method)
        self._store.prune(header)
        down = self._received(request, header)
        with self._resources.workbench(header.round) as bench:
            if privacy:
                self._budget(header).spend(round_charge(privacy, bench))
            step = SiteStep(method, bench, privacy, kept, down, ask_server)
            kept = step.take()
        assert bench.training and step.outgoing
        if step.diverged:
            self._store.log_error(Diverged(f"round {header.round}'s result, which was kept from the server,"))
        trained = Trained(
            **request.echo,
            state_id=self._store.save(header, kept),
            steps=bench.training.steps,
            loss=None if privacy else bench.training.mean_loss,
            numbers=step.numbers,
            epsilon=self._epsilon(header),
        )
        return Message(trained, step.outgoing.wire)

    def _evaluate(self, request: Message, header: Evaluate) -> Message:
        resources, method = self._resources, self._resources.method
        state = self._store.load(header, method).state
        down = self._received(request, header)
        with resources.workbench(header.round, protected=False) as bench:
            bench.load(method.site_model(bench.setup, state, down))
            if header.state_id is None:
                scoring.estimate_own_statistics(bench)
            bench.setup.finalise(bench.network)
            if header.split == "validation":
                return Message(Scored(**request.echo), scoring.validate(bench))
            counts = scoring.test(bench, resources, self._store.folder)
            drift = measure_drift(bench, resources, state, down)
        return Message(Scored(**request.echo, drift=drift, epsilon=self._epsilon(header)), counts)

    def _received(self, request: Message, header: Train | Evaluate) -> Broadcast:
        resources = self._resources
        tensors = self._store.with_frozen_weights(request, resources.setup.roles.frozen)
        return resources.method.records.down.from_flat(tensors, header.numbers)

    def _data_digest(self, request: Request) -> str:
        return hashlib.sha256(f"{request.run_id} {self._resources.data_digest}".encode()).hexdigest()[:16]

    def _epsilon(self, request: Request) -> float | None:
        return self._budget(request).spent() if self._study.privacy else None

    def _budget(self, request: Request) -> Budget:
        """The server names the study, and with it the site's folder, so the ledger is not kept in there."""
        assert self._study.privacy
        policy = self._site_file.policy.privacy if self._site_file else None
        if policy and policy.ledger:
            path = policy.ledger
        elif self._site_file_path and not self._simulated:
            path = self._site_file_path.with_suffix(".privacy.json")
        else:
            path = self._store.folder.with_name(f"{self._name}.privacy.json")
        budget = Budget(path, self._study.name, request.run_id, self._study.privacy, policy)
        if request.state_id:
            budget.require_record()
        return budget

    @cached_property
    def _site_file(self) -> SiteFile | None:
        return read_site_file(self._site_file_path) if self._site_file_path else None

    @cached_property
    def _resources(self) -> SiteResources:
        return gather_resources(self._study, self._name, self._site_file, self._simulated, self._shared)

    def _shareable_cause(self, error: Exception) -> str:
        """Only our own messages are known to name no patient or file. A simulation has nothing to hide."""
        private = not (self._simulated and self._study.simulate)
        where = "The details are in errors.log in the site's folder."
        # torch has no error type of its own for the CPU's memory.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            return (
                "it ran out of memory. Lower local.batch_size or images.size, or set "
                "compute.precision to bfloat16."
            )
        if isinstance(error, DataError) and private:
            return f"{error.shareable.rstrip('.')}. {where}"
        if isinstance(error, SilonormError):
            return str(error)
        return f"{type(error).__name__}. {where}" if private else f"{type(error).__name__}: {error}"
