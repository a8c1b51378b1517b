"""The methods. To build one in, subclass `Method` and list it here."""

from silonorm.methods.base import Method
from silonorm.methods.baselines import Centralized, LocalOnly
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.fbn import FBN, HybridBN
from silonorm.methods.fedbps import FedBPS
from silonorm.methods.fedgkt import FedGKT
from silonorm.methods.fedmix import FedAdp, FedMix
from silonorm.methods.fedtan import FedTAN
from silonorm.methods.fixbn import FixBN
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.scaffold import Scaffold
from silonorm.methods.sharing import FedAvg, FedBN, FedPer, LGFedAvg, SiloBN

_BUILT_IN: list[type[Method]] = [Lockstep, BNScaffold, Scaffold, FedAvg]
# Other ways to treat BN's statistics.
_BUILT_IN += [SiloBN, FedBN, FedTAN, FixBN, FBN, HybridBN]
# Personal weights, other layers, distillation, and the baselines.
_BUILT_IN += [FedBPS, FedPer, LGFedAvg, FedMix, FedAdp, FedGKT, Centralized, LocalOnly]

METHODS: dict[str, type[Method]] = {method.model_fields["name"].default: method for method in _BUILT_IN}
