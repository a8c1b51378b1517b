"""The methods. To add one, subclass `Method` and list it here."""

from silonorm.methods.base import Method
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.scaffold import Scaffold
from silonorm.methods.sharing import Centralized, FedAvg, LocalOnly, SiloBN

METHODS: dict[str, type[Method]] = {
    method.model_fields["name"].default: method
    for method in (BNScaffold, Scaffold, FedAvg, SiloBN, Centralized, LocalOnly)
}
