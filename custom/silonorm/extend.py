"""All that a method in another package may import. docs/extending.md describes it."""

from silonorm.methods.base import Method, Visit
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.plan import (
    Broadcast,
    Kind,
    Plan,
    Records,
    Sent,
    ServerState,
    Sharing,
    SiteState,
    Update,
    tensors,
)
from silonorm.methods.scaffold import Scaffold
from silonorm.methods.sharing import FedBN, SiloBN
from silonorm.methods.workbench import Steps

__all__ = [
    "BNScaffold",
    "Broadcast",
    "FedBN",
    "Kind",
    "Method",
    "Plan",
    "Records",
    "Scaffold",
    "Sent",
    "ServerState",
    "Sharing",
    "SiloBN",
    "SiteState",
    "Steps",
    "Update",
    "Visit",
    "tensors",
]
