"""FedProx (Li et al. 2020): local steps minimise  loss + μ/2·‖w − w₀‖²,  with w₀ the round's start."""

from dataclasses import replace

from pydantic import Field

from silonorm.extend import BNScaffold, Method


class FedProx(Method):
    mu: float = Field(0.01, ge=0)

    def train(self, site, steps):
        weights = [weight for weight in (steps.network or site.network).parameters() if weight.requires_grad]
        pairs = [(weight, weight.detach().clone()) for weight in weights]

        def proximal_term():
            return self.mu / 2 * sum((weight - start).square().sum() for weight, start in pairs)

        return super().train(site, replace(steps, penalties=(*steps.penalties, proximal_term)))


class ProximalBNScaffold(FedProx, BNScaffold):
    """Methods compose by inheritance."""
