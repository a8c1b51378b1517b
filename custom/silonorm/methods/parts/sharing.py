"""Which tensors stay at a site: the rows of one table."""

from silonorm.methods.plan import Sharing
from silonorm.nn.roles import BN_STATISTICS, Role

EVERYTHING = Sharing()
ALL_BUT_STATISTICS = Sharing(
    "all weights, without BN statistics", lambda setup: setup.roles.names(*BN_STATISTICS)
)
ALL_BUT_BATCH_NORM = Sharing(
    "all weights outside BN layers", lambda setup: setup.roles.names(Role.BN_AFFINE, *BN_STATISTICS)
)
ALL_BUT_HEAD = Sharing("all weights and BN statistics outside the classifier head", lambda setup: setup.head)
NOTHING = Sharing(None, lambda setup: frozenset(setup.roles.by_name))
