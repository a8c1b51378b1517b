from silonorm.federation.site.policy import gather_resources  # noqa: F401  # ALIAS
from silonorm.federation.site.train import SharedResources, SiteResources  # noqa: F401  # ALIAS
