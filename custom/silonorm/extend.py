"""All that a method in another package may import."""

from silonorm.methods.base import Broadcast, Method, Records, ServerState, SiteState, Update, Visit, tensors
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.plan import Kind, Plan, Sent, Sharing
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
