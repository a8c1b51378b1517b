"""All that a method in another package may import."""

from silonorm.methods.base import Broadcast, Method, Records, ServerState, SiteState, Update, Visit, tensors
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.plan import Kind, Plan, Sent, Sharing
from silonorm.methods.scaffold import Scaffold
from silonorm.methods.sharing import FedBN, SiloBN
from silonorm.methods.workbench import Steps

# To inherit from.
__all__ = ["BNScaffold", "FedBN", "Method", "Scaffold", "SiloBN"]
# To say what a method sends, and to write its steps.
__all__ += ["Kind", "Plan", "Sent", "Sharing"]
__all__ += ["Broadcast", "Records", "ServerState", "SiteState", "Steps", "Update", "Visit", "tensors"]
