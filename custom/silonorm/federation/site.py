"""One hospital's side of a study: a request comes in, a reply goes out, and all state is on disk."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from silonorm.data.dataset import Split
from silonorm.data.site_file import SiteFile, read_site_file
from silonorm.errors import DataError, RunError, SilonormError
from silonorm.evaluation.tally import tally
from silonorm.federation.conversation import AskServer, Conversation
from silonorm.federation.devices import thread_count
from silonorm.federation.drift import measure_drift
from silonorm.federation.export import export_model
from silonorm.federation.messages import (
    Answer,
    Evaluate,
    Failed,
    Message,
    Prepare,
    Question,
    Ready,
    Request,
    Scored,
    Train,
    Trained,
    first_non_finite,
)
from silonorm.federation.resources import SharedResources, SiteResources, gather_resources
from silonorm.federation.site_store import SiteStore
from silonorm.federation.workbench import SiteWorkbench
from silonorm.methods.state import Broadcast
from silonorm.nn.roles import Tensors, layout_digest
from silonorm.seeds import derive_seed
from silonorm.study import Study
from silonorm.version import VERSION

# Beyond this many simulated sites, BN drift would cost more than it shows.
MAX_SITES_WITH_DRIFT = 20


class Diverged(RunError):
    def __init__(self, what: str) -> None:
        super().__init__(f"training diverged ({what} is not finite). Lower local.lr, or set local.clip.")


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
    ) -> None:
        """`simulated` means the researcher's own machine. A real site's file may name another `folder`."""
        self._study = study
        self._name = name
        self._store = SiteStore(folder, name)
        self._site_file_path = site_file
        self._simulated = simulated
        self._shared = shared or SharedResources(study)
        self._conversation: Conversation | None = None

    def handle(self, request: Message) -> Message:
        """Never raises: an error is written to the site's own log, and the reply says what may be shared."""
        try:
            reply = self._dispatch(request)
            self._store.log_sent(reply)
        except Exception as error:
            self.abandon_round()
            self._store.log_error(error)
            cause = self._shareable_cause(error)
            reply = Message(Failed(**_echo(request), cause=cause, diverged=isinstance(error, Diverged)))
            with suppress(SilonormError):
                self._store.log_sent(reply)
        return reply

    def abandon_round(self) -> None:
        if self._conversation:
            self._conversation.abandon()
        self._conversation = None

    def _dispatch(self, request: Message) -> Message:
        header = request.header
        if not isinstance(header, Prepare | Train | Answer | Evaluate):
            raise RunError(f"it was sent a {header.kind} message, which is not a request.")
        self._require_same_study(header)
        torch.set_num_threads(thread_count(self._study))
        if isinstance(header, Answer):
            return self._go_on_with_round(request, header)
        self.abandon_round()
        if isinstance(header, Prepare):
            return self._prepare(request, header)
        if isinstance(header, Train):
            return self._start_round(request, header)
        return self._evaluate(request, header)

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
        data = self._resources.data
        self._store.join(header)
        self._store.load(header)
        with self._workbench(header) as bench:
            layout = layout_digest(bench.network)
        splits: dict[Any, Split] = {"train": data.train, "validation": data.validation, "test": data.test}
        return Message(
            Ready(
                **_echo(request),
                classes=list(data.classes),
                image_shape=list(data.image_shape),
                images=data.preprocessing or self._study.images,
                model_layout=layout,
                class_counts={name: split.class_counts(len(data.classes)) for name, split in splits.items()},
            )
        )

    def _start_round(self, request: Message, header: Train) -> Message:
        if not self._study.method.exchanges:
            return self._train(request, None)
        self._store.record_request(0, request)
        self._conversation = Conversation(partial(self._train, request))
        return self._reply_in_round(request, self._conversation.start())

    def _go_on_with_round(self, request: Message, header: Answer) -> Message:
        if self._conversation is None or self._conversation.answers_given != header.exchange:
            self._replay_round(header)
        assert self._conversation
        self._store.record_request(header.exchange + 1, request)
        return self._reply_in_round(request, self._conversation.answer(request.tensors))

    def _replay_round(self, header: Answer) -> None:
        """This process did not start the round, so it takes the step again with the recorded answers."""
        self.abandon_round()
        start = self._store.recorded_request(0)
        if start.header.round != header.round:
            raise RunError(f"it was sent an answer for round {header.round}, which it did not start.")
        self._conversation = Conversation(partial(self._train, start))
        outcome = self._conversation.start()
        for position in range(1, header.exchange + 1):
            if not isinstance(outcome, Message):
                outcome = self._conversation.answer(self._store.recorded_request(position).tensors)
        if isinstance(outcome, Message):
            raise RunError(f"it was sent answer {header.exchange}, but asked no such question.")

    def _reply_in_round(self, request: Message, outcome: Tensors | Message) -> Message:
        assert self._conversation
        if isinstance(outcome, Message):
            self.abandon_round()
            self._store.forget_requests()
            return Message(outcome.header.model_copy(update=_echo(request)), outcome.tensors)
        if name := first_non_finite(outcome):
            raise Diverged(name)
        return Message(Question(**_echo(request), exchange=self._conversation.answers_given), outcome)

    def _train(self, request: Message, ask_server: AskServer | None) -> Message:
        header = request.header
        assert isinstance(header, Train)
        with self._workbench(header) as bench:
            state = self._store.load(header)
            self._store.prune(header.round, keep={header.state_id, header.best_state_id})
            bench.ask_server = ask_server or bench.ask_server
            broadcast = Broadcast.from_flat(request.tensors, header.scalars)
            state, update = self._study.method.site_step(bench, state, broadcast)
        assert bench.training
        steps, loss, _ = bench.training
        tensors = update.flat()
        if name := first_non_finite(tensors | state.personal) if math.isfinite(loss) else "the loss":
            raise Diverged(name)
        state_id = self._store.save(header, state)
        return Message(
            Trained(**_echo(request), state_id=state_id, steps=steps, loss=loss, scalars=update.scalars),
            tensors,
        )

    def _evaluate(self, request: Message, header: Evaluate) -> Message:
        study, data, pooled = self._study, self._resources.data, self._resources.pooled
        state = self._store.load(header)
        broadcast = Broadcast.from_flat(request.tensors, header.scalars)
        with self._workbench(header) as bench:
            model = study.method.site_model(bench.setup, state, broadcast)
            bench.load(model)
            if header.split == "validation":
                return Message(Scored(**_echo(request)), self._score(bench, data.validation, "own", 0))
            counts = self._score(bench, data.test, "own", study.evaluation.replicates)
            personal = study.method.is_personal(bench.setup)
            if pooled and personal:
                counts |= self._score(bench, pooled.test, "cross_site", study.evaluation.replicates)
            if personal or not pooled:
                export_model(
                    self._store.folder,
                    model,
                    study,
                    bench.setup,
                    classes=data.classes,
                    images=data.preprocessing or study.images,
                    round_number=header.round,
                    site=self._name,
                )
            drift = {}
            if pooled and len(study.site_names) <= MAX_SITES_WITH_DRIFT:
                corrections = study.method.corrections(bench, state, broadcast)
                drift = measure_drift(bench, data.train, pooled.train, corrections)
        return Message(Scored(**_echo(request), drift=drift), counts)

    def _score(self, bench: SiteWorkbench, split: Split, group: str, replicates: int) -> Tensors:
        probabilities = bench.probabilities(split)
        if not math.isfinite(probabilities.sum()):
            raise Diverged("the model's output")
        # The resamples depend on whose patients they are, never on the model, so that methods pair.
        seed = derive_seed(self._study.seed, "resamples", self._name if group == "own" else "")
        counts = tally(probabilities, split.labels, split.patients, replicates=replicates, seed=seed)
        return {f"{group}/{name}": tensor for name, tensor in counts.items()}

    @contextmanager
    def _workbench(self, request: Request) -> Iterator[SiteWorkbench]:
        resources, study = self._resources, self._study
        training = resources.pooled if study.method.pools_data and resources.pooled else resources.data
        with resources.networks.borrow(resources.device) as network:
            # For what draws on the global stream, such as dropout.
            torch.manual_seed(derive_seed(study.seed, "network", self._name, request.round))
            yield SiteWorkbench(
                study,
                resources.networks.setup,
                self._name,
                request.round,
                resources.device,
                network,
                training.train,
                resources.data.validation,
            )

    @cached_property
    def _fingerprint(self) -> str:
        return self._study.fingerprint()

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
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return (
                "it ran out of memory. Lower local.batch_size or images.size, or set "
                "compute.precision to bfloat16."
            )
        if isinstance(error, DataError) and private:
            return f"{error.shareable.rstrip('.')}. {where}"
        if isinstance(error, SilonormError):
            return str(error)
        return f"{type(error).__name__}. {where}" if private else f"{type(error).__name__}: {error}"


def _echo(request: Message) -> dict[str, Any]:
    return {"request_id": request.header.request_id, "round": request.header.round}
