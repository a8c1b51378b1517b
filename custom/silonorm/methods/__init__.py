"""The methods. To build one in, subclass `Method` and list it here."""

from silonorm.methods import fbn, fedbps, fedgkt, fedmix, fedtan, fixbn, scaffold, sharing
from silonorm.methods.base import Method
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.probe import Probe

_BUILT_IN: list[type[Method]] = [Lockstep, Probe, BNScaffold, scaffold.Scaffold, sharing.FedAvg]
# Other ways to treat BN's statistics.
_BUILT_IN += [sharing.SiloBN, sharing.FedBN, fedtan.FedTAN, fixbn.FixBN, fbn.FBN, fbn.HybridBN]
# Personal weights, other layers, distillation, and the baselines.
_BUILT_IN += [fedbps.FedBPS, sharing.FedPer, sharing.LGFedAvg, fedmix.FedMix, fedmix.FedAdp]
_BUILT_IN += [fedgkt.FedGKT, sharing.Centralized, sharing.LocalOnly]

METHODS: dict[str, type[Method]] = {method.model_fields["name"].default: method for method in _BUILT_IN}
