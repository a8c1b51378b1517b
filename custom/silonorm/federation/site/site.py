"""One hospital's side of a study, in the order in which it happens.

Every request comes in through `handle`, and every reply leaves through it, after it is logged. `resources`
applies the site's policy and reads its data, `step` trains, `scoring` counts, and `store` keeps the state.
Under `privacy.secure`, `keyring` admits a request and `masking` hides the reply.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from silonorm.core.errors import ConfigError, RunError, SilonormError
from silonorm.core.tensors import as_group, in_group
from silonorm.data.dataset import Split
from silonorm.data.site_file import SiteFile, read_site_file
from silonorm.federation.messages import (
    Answer,
    Collect,
    Collected,
    Describe,
    Described,
    Evaluate,
    Failed,
    Message,
    Prepare,
    Present,
    Probe,
    Probed,
    Ready,
    Rehearse,
    Rehearsed,
    Request,
    RollCall,
    Scored,
    Train,
    Trained,
    padding,
)
from silonorm.federation.site import held_counts, trial
from silonorm.federation.site.evaluate import (
    describe,
    estimate_own_statistics,
    measure_drift,
    score_test,
    score_validation,
)
from silonorm.federation.site.exchange import Exchanges
from silonorm.federation.site.resources import (
    SharedResources,
    SiteResources,
    apply_policy,
    gather_resources,
    site_machine,
    wanted_device,
)
from silonorm.federation.site.safeguards import Safeguards
from silonorm.federation.site.secure import MaskedRound
from silonorm.federation.site.store import SiteStore
from silonorm.federation.site.train import AskServer, NoiseShare, SiteStep
from silonorm.methods.base import Exchanging
from silonorm.methods.plan import Broadcast
from silonorm.privacy import masks
from silonorm.privacy.masks import Endorser
from silonorm.study import Study
from silonorm.training.device import threads, unwanted_cpu
from silonorm.training.loop import Diverged
from silonorm.version import VERSION


class Site:
    def __init__(
        self,
        study: Study,
        name: str,
        folder: Path,
        *,
        site_file: Path | SiteFile | None = None,
        simulated: bool,
        place: int = 0,
        shared: SharedResources | None = None,
        check_engine: Callable[[], None] = lambda: None,
        endorser: Endorser | None = None,
    ) -> None:
        """`simulated` means the researcher's own machine. A real site's file may name another `folder`.

        `place` tells the jobs apart that run at once at a real site, so that they take different GPUs.
        """
        self._study = study
        self._name = name
        self._store = SiteStore(folder, name, remember=shared is None)
        self._given_site_file = site_file
        self._simulated = simulated
        self._place = study.site_names.index(name) if simulated and name in study.site_names else place
        self._check_engine = check_engine
        self._endorser = endorser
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
        if not isinstance(header, Request):
            raise RunError(f"it was sent a {header.kind} message, which is not a request.")
        self._require_same_study(header)
        if header.data and not isinstance(header, Prepare) and header.data != self._data_digest(header):
            raise RunError("its data have changed since the study began. Stop the job, and resume it.")
        if not isinstance(header, Answer):
            self.abandon_round()
        if isinstance(header, Prepare):
            return self._prepare(request, header)
        if isinstance(header, Rehearse):
            return self._rehearse(request, header)
        if isinstance(header, Probe):
            return Message(Probed(**request.echo), padding(header.reply_bytes))
        if isinstance(header, RollCall):
            return self._answer_roll_call(request, header)
        if isinstance(header, Evaluate):
            return self._evaluate(request, header)
        # The policy is applied when the resources are first needed.
        resources = self._resources
        if isinstance(header, Describe):
            cohort = describe(resources.data, self._study.evaluation, resources.min_cell)
            return Message(Described(**request.echo, cohort=cohort))
        if not (self._study.secure or header.cohort or isinstance(header, Collect)):
            return self._take_part(request, header)
        if header.cohort is None:
            raise RunError("it was asked for a reply without masks.")
        with self._safeguards.keyring.serving(header, self._inputs(header)):
            if isinstance(header, Collect):
                counts = held_counts.masked(self._store.folder, resources, self._safeguards.keyring, header)
                return Message(Collected(**request.echo), counts)
            return self._take_part(request, header)

    def _take_part(self, request: Message, header: Train | Answer) -> Message:
        if not self._study.trains(self._name):
            raise RunError("it was asked to train, and the study has it only test.")
        if isinstance(header, Answer):
            return self._exchanges.go_on(request, header, self._store.folder / "round")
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
        self._check_engine()
        self._store.join(header)
        self._store.load(header, resources.method)
        # A share of the noise costs what the roll call will tell.
        affordable = None if self._study.shares_noise else self._affordable_rounds(header, header.round, None)
        task = resources.setup.task
        splits: dict[Any, Split] = {"train": data.train, "validation": data.validation, "test": data.test}
        return Message(
            Ready(
                **request.echo,
                classes=list(data.classes),
                image_shape=list(data.image_shape),
                images=data.preprocessing or self._study.images,
                model_layout=resources.setup.roles.layout_digest,
                class_counts={
                    name: task.class_counts(split, len(data.classes)) for name, split in splits.items()
                },
                sizes={name: len(split) for name, split in splits.items()},
                data=self._data_digest(header),
                patients={name: len(set(split.patients.tolist())) for name, split in splits.items()},
                lacks_subgroups=[
                    name for name in self._study.evaluation.subgroups if name not in resources.subgroups
                ],
                hides_counts=self._safeguards.hides_counts,
                min_cell=resources.min_cell,
                affordable_rounds=affordable,
                device=resources.machine.name,
                gpu_problem=self._gpu_problem,
                **self._safeguards.spent(header),
            )
        )

    def _rehearse(self, request: Message, header: Rehearse) -> Message:
        """Each part is reported even if another fails."""
        told: dict[str, Any] = {"refusal": None, "device": None, "gpu_problem": self._gpu_problem}
        try:
            apply_policy(self._study, self._name, self._site_file, self._simulated)
        except ConfigError as error:
            told["refusal"] = str(error)
        # Prepare has said what is wrong with the device.
        with suppress(ConfigError):
            told["device"] = site_machine(self._study, self._site_file, self._place).name
        try:
            told["trial"] = trial.time_steps(self._resources) if header.is_prepared else None
        except Exception as error:
            self._store.log_error(error)
            told["trial_problem"] = self._shareable_cause(error)
        return Message(Rehearsed(**request.echo, version=VERSION, torch=str(torch.__version__), **told))

    def _answer_roll_call(self, request: Message, header: RollCall) -> Message:
        study, resources, data = self._study, self._resources, self._resources.data
        images = {"train": len(data.train), "validation": len(data.validation), "test": len(data.test)}
        with resources.workbench(header.round, protected=False) as bench:
            part = resources.method.own_part(bench)
        keyring = self._safeguards.keyring
        offer = keyring.offer(
            images=images,
            inputs=self._inputs(header),
            splits={name: keyring.key.keyed_digest(each) for name, each in resources.split_digests.items()},
            part=part,
            subgroups=resources.test_subgroups,
        )
        share = NoiseShare.of(study, header.weight, study.sites_per_round)
        affordable = self._affordable_rounds(header, header.rounds_done, share)
        return Message(
            Present(
                **request.echo,
                offer=offer,
                hides_counts=self._safeguards.hides_counts,
                affordable_rounds=affordable,
            )
        )

    def _affordable_rounds(self, request: Request, done: int, share: NoiseShare | None) -> int | None:
        if not (self._study.trains(self._name) and len(self._resources.data.train)):
            return None
        with self._resources.workbench(done + 1, share=share) as bench:
            return self._safeguards.affordable_rounds(request, bench)

    def _train(self, request: Message, ask_server: AskServer | None = None) -> Message:
        header, method, noise = request.header, self._resources.method, self._study.noise
        assert isinstance(header, Train)
        kept = self._store.load(header, method)
        self._store.prune(header)
        down, masking, share, secret = self._received(request, header), None, None, None
        if cohort := header.cohort:
            masking = MaskedRound(self._safeguards.keyring, header, down, kept)
            kept, ask_server = masking.kept, masking.asking(ask_server)
            share = NoiseShare.of(self._study, cohort.weights[self._name], len(cohort.weights))
            # A simulation has nothing to hide, and is to follow from its seed.
            secret = None if self._simulated else masking.secret_seed(self._store.secret(header))
        with self._resources.workbench(header.round, share=share, secret=secret) as bench:
            self._safeguards.spend(header, bench)
            step = SiteStep(method, bench, noise, kept, down, ask_server)
            kept = step.take()
        assert bench.training and step.outgoing
        if step.diverged:
            self._store.log_error(Diverged(f"round {header.round}'s result, which was kept from the server,"))
        tensors, numbers, loss = step.outgoing.wire, step.numbers, None if noise else bench.training.mean_loss
        if masking:
            tensors, numbers, loss = masking.update(step, loss), {}, None
            kept = kept._replace(lineage=masking.lineage)
        trained = Trained(
            **request.echo,
            state_id=self._store.save(header, kept),
            steps=bench.training.steps,
            loss=loss,
            numbers=numbers,
            **self._safeguards.spent(header),
        )
        return Message(trained, tensors)

    def _evaluate(self, request: Message, header: Evaluate) -> Message:
        resources, method = self._resources, self._resources.method
        if self._safeguards.hides_counts and not header.hold:
            raise RunError("it was asked for its own counts, which it keeps back.")
        state = self._store.load(header, method).state
        down = self._received(request, header)
        with resources.workbench(header.round, protected=False) as bench:
            bench.load(method.site_model(bench.setup, state, down))
            if header.state_id is None:
                estimate_own_statistics(bench, resources.data)
            bench.setup.finalise(bench.network)
            if header.split == "validation":
                counts, point, told = score_validation(bench, header.point), header.point, {}
            else:
                counts, point = score_test(bench, resources, self._store.folder, header.point, header.hold)
                told = {
                    "subgroups": [] if header.hold else resources.test_subgroups,
                    "point": None if header.hold or point == header.point else point,
                    "drift": measure_drift(bench, resources, state, down),
                    **self._safeguards.spent(header, tight=True),
                }
            scored = held_counts.scored_name(bench, header) if header.hold or not self._simulated else None
        if scored and not header.hold:
            held_counts.release(self._store.folder, self._name, scored, {})
        elif scored:
            held_counts.hold(self._store.folder, resources, header, down, counts, scored, point)
            counts = as_group(in_group(counts, "cross_site"), "cross_site")
            told["counted_with"] = self._safeguards.keyring.counted_with(header.split)
        return Message(Scored(**request.echo, **told), counts)

    def _received(self, request: Message, header: Train | Evaluate) -> Broadcast:
        resources = self._resources
        tensors = self._store.with_frozen_weights(request, resources.setup.roles.frozen)
        return resources.method.records.down.from_flat(tensors, header.numbers)

    def _data_digest(self, request: Request) -> str:
        text = " ".join([request.run_id, *self._resources.split_digests.values()])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _inputs(self, request: Request) -> str:
        """By this the site's peers notice that its data or its secret have changed."""
        return masks.digest([self._store.secret(request).value, self._resources.ordered_digest])[:32]

    @cached_property
    def _safeguards(self) -> Safeguards:
        path = self._given_site_file if isinstance(self._given_site_file, Path) else None
        where = self._store.folder, path, self._site_file
        return Safeguards(self._study, self._name, *where, self._simulated, self._endorser)

    @property
    def _gpu_problem(self) -> str | None:
        return unwanted_cpu(wanted_device(self._study, self._site_file))

    @cached_property
    def _site_file(self) -> SiteFile | None:
        given = self._given_site_file
        return read_site_file(given) if isinstance(given, Path) else given

    @cached_property
    def _resources(self) -> SiteResources:
        return gather_resources(
            self._study, self._name, self._site_file, self._simulated, self._shared, self._place
        )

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
        if isinstance(error, SilonormError) and private and error.shareable != str(error):
            return f"{error.shareable.rstrip('.')}. {where}"
        if isinstance(error, SilonormError):
            return str(error)
        return f"{type(error).__name__}. {where}" if private else f"{type(error).__name__}: {error}"
