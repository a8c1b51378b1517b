"""One hospital's side of a study: a request comes in, a reply goes out, and its state is kept on disk."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from silonorm.core.errors import DataError, RunError, SilonormError
from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.data.site_file import SiteFile, read_site_file
from silonorm.federation.protocol.messages import (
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
from silonorm.federation.site import scoring
from silonorm.federation.site.conversation import AskServer, Conversation
from silonorm.federation.site.protection import ProtectedWorkbench, training_workbench
from silonorm.federation.site.resources import SharedResources, SiteResources, gather_resources
from silonorm.federation.site.store import SiteStore
from silonorm.methods.state import Broadcast
from silonorm.nn.roles import layout_digest
from silonorm.privacy.budget import Budget
from silonorm.study import Study
from silonorm.training.devices import thread_count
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
    ) -> None:
        """`simulated` means the researcher's own machine. A real site's file may name another `folder`."""
        self._study = study
        self._name = name
        self._store = SiteStore(folder, name, remember=shared is None)
        self._site_file_path = site_file
        self._simulated = simulated
        self._shared = shared or SharedResources(study)
        self._conversation: Conversation | None = None
        self._records_round = True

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
        affordable, wanted = None, self._study.rounds - header.round
        with self._resources.workbench(header.round + 1, training_workbench(self._study)) as bench:
            layout = layout_digest(bench.network)
            if isinstance(bench, ProtectedWorkbench):
                affordable = self._budget(header).affordable_rounds(bench.round_charge(), wanted)
        splits: dict[Any, Split] = {"train": data.train, "validation": data.validation, "test": data.test}
        return Message(
            Ready(
                **_echo(request),
                classes=list(data.classes),
                image_shape=list(data.image_shape),
                images=data.preprocessing or self._study.images,
                model_layout=layout,
                class_counts={name: split.class_counts(len(data.classes)) for name, split in splits.items()},
                epsilon=self._epsilon(header),
                affordable_rounds=None if affordable == wanted else affordable,
            )
        )

    def _start_round(self, request: Message, header: Train) -> Message:
        if not self._study.method.exchanges:
            return self._train(request, None)
        self._records_round = header.store
        if self._records_round:
            self._store.record_request(0, request)
        self._conversation = Conversation(partial(self._train, request))
        return self._reply_in_round(request, self._conversation.start())

    def _go_on_with_round(self, request: Message, header: Answer) -> Message:
        if self._conversation is None or self._conversation.answers_given != header.exchange:
            self._replay_round(header)
        assert self._conversation
        if self._records_round:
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
        with self._resources.workbench(header.round, training_workbench(self._study)) as bench:
            state = self._store.load(header)
            self._store.prune(header)
            bench.ask_server = ask_server or bench.ask_server
            if isinstance(bench, ProtectedWorkbench):
                self._budget(header).spend(bench.round_charge())
            state, update = bench.step(state, Broadcast.from_flat(request.tensors, header.scalars))
        assert bench.training
        if isinstance(bench, ProtectedWorkbench) and bench.diverged:
            self._store.log_error(Diverged(f"round {header.round}'s result, which was kept from the server,"))
        trained = Trained(
            **_echo(request),
            state_id=self._store.save(header, state),
            steps=bench.training.steps,
            loss=None if self._study.privacy else bench.training.mean_loss,
            scalars=update.scalars,
            epsilon=self._epsilon(header),
        )
        return Message(trained, update.flat())

    def _evaluate(self, request: Message, header: Evaluate) -> Message:
        resources, state = self._resources, self._store.load(header)
        broadcast = Broadcast.from_flat(request.tensors, header.scalars)
        with resources.workbench(header.round) as bench:
            if header.split == "validation":
                return Message(Scored(**_echo(request)), scoring.validate(bench, state, broadcast))
            counts, drift = scoring.conclude(bench, state, broadcast, resources, self._store.folder)
        return Message(Scored(**_echo(request), drift=drift, epsilon=self._epsilon(header)), counts)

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


def _echo(request: Message) -> dict[str, Any]:
    return {"request_id": request.header.request_id, "round": request.header.round}
