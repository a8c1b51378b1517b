"""A method: its settings, its plan, and steps from state to state.

The steps here are FedAvg's (McMahan et al. 2017) over whatever does not stay at the site:

    site     Δ_i = w_E − w₀
    server   w ← w + Σ p_i·Δ_i / Σ p_i        over the sites that replied
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import ConfigDict, TypeAdapter, model_validator
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import resolve
from silonorm.core.settings import Arguments, Choice, Settings, validate
from silonorm.core.tensors import Tensors, weighted_sum
from silonorm.methods.plan import Broadcast, Plan, Records, ServerState, SiteState, Total
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.norm.correction import Correction
from silonorm.nn.settings import ModelSettings
from silonorm.training.loop import Training


class Visit(NamedTuple):
    # The round of the site's last accepted update, if it has one.
    last_round: int | None
    # Otherwise the site only scores the model.
    trains: bool


class Method(Settings):
    """The fields are the method's settings. States and messages are of the types in `records`."""

    name: str = ""

    records: ClassVar[Records] = Records()
    # Completes "Choose it …".
    choose_when: ClassVar[str] = ""
    # What the method turns the model's BN layers into, as `model.norm` would.
    norm: ClassVar[str | None] = None

    def defaults(self, rounds: int) -> Iterable[Choice]:
        """For settings that the study leaves open. Only built-in methods are asked."""
        return ()

    def fitted(self, model: ModelSettings) -> Self:
        """The form that runs, for a method whose plan depends on the study's model."""
        return self

    def plan(self) -> Plan:
        return Plan()

    # At a site

    def site_model(self, setup: Setup, state: Any, down: Any) -> Tensors:
        """The whole model that this site trains from and predicts with."""
        return down.model | state.personal

    def site_step(self, site: Workbench, state: Any, down: Any) -> SiteState:
        """Calls `site.send` once, and returns the site's new state."""
        site.load(self.site_model(site.setup, state, down))
        self.train(site, Steps())
        site.send(self.records.up(model_change=site.change_from(down.model)))
        return replace(state, personal=site.personal())

    def corrections(self, network: nn.Module, state: Any, down: Any) -> dict[str, Correction]:
        """How the site's batch statistics are corrected in training, by BN layer."""
        return {}

    def own_part(self, site: Workbench) -> str:
        """Names any part of the update that only some sites fill. A secure sum needs enough of them."""
        return ""

    def train(self, site: Workbench, steps: Steps) -> Training:
        """Every method's local steps pass through here, so an override reaches them all."""
        return site.train(steps)

    # On the server

    def init(self, setup: Setup, model: Tensors) -> ServerState:
        return self.records.server(model=model)

    def broadcast(self, current: ServerRound, state: Any, visit: Visit) -> Broadcast:
        """A new site also gets the initial values of what stays."""
        held = frozenset() if visit.last_round is None else self.plan().stays(current.setup)
        return self.records.down(model={name: each for name, each in state.model.items() if name not in held})

    def server_step(self, current: ServerRound, state: Any, total: Total[Any]) -> ServerState:
        return replace(state, model=current.optimizer.apply(state.model, total.mean.model_change))

    def details(self, setup: Setup, state: Any) -> dict[str, Any]:
        """What the results should say of the method's state, as JSON."""
        return {}

    # For a site step that calls `site.exchange`. The plan says under `besides` what that sends.

    def question_layout(self, current: ServerRound, names: Iterable[str]) -> Tensors:
        """The names, shapes and types of the question that holds these names. Empty if there is none."""
        return {}

    def question_problem(self, current: ServerRound, exchange: int, tensors: Tensors) -> str | None:
        """Why what a site sent in mid-round, which is finite, cannot be used."""
        return "the method asks no questions"

    def answer(
        self, current: ServerRound, state: Any, questions: Mapping[str, Tensors]
    ) -> tuple[ServerState, dict[str, Tensors]]:
        """Among the sites that sent the same names: the weighted mean, and of whole numbers the sum."""
        # A network that skips layers at random can bring sites to different layers.
        alike: defaultdict[frozenset[str], list[str]] = defaultdict(list)
        for site, tensors in questions.items():
            alike[frozenset(tensors)].append(site)
        answers: dict[str, Tensors] = {}
        for sites in alike.values():
            present = sum(current.weights[site] for site in sites)
            pooled = weighted_sum((current.weights[site] / present, questions[site]) for site in sites)
            whole = [name for name, tensor in questions[sites[0]].items() if not tensor.is_floating_point()]
            pooled |= weighted_sum((1, {name: questions[site][name] for name in whole}) for site in sites)
            answers |= dict.fromkeys(sites, pooled)
        return state, answers


# A method from another package. Reading a study never imports it: a site first reads its policy.


class OutsideMethod(Settings):
    """Its other keys are the method's settings, which are checked once it is loaded."""

    model_config = ConfigDict(extra="allow")

    name: str

    @model_validator(mode="before")
    @classmethod
    def _typed_as_yaml_has_them(cls, content: Any) -> Any:
        return TypeAdapter(Arguments).validate_python(content)

    def load(self) -> Method:
        found = resolve(self.name, "method.name")
        if not (isinstance(found, type) and issubclass(found, Method)):
            raise ConfigError(f"method.name: {self.name} is not a subclass of silonorm.extend.Method.")
        method = validate(found, self.model_extra or {}, None, f"method {self.name}")
        return method.model_copy(update={"name": self.name})
