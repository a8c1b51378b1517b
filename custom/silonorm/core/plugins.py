from silonorm.core.settings import Plugin, is_plugin, or_plugin  # noqa: F401  # ALIAS
from silonorm.core.settings import import_named as resolve  # noqa: F401  # ALIAS
