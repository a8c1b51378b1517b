"""Which sites answer the administrator, and which jobs they run."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from silonorm.core.errors import RunError
from silonorm.flare.bulletin import Bulletin
from silonorm.flare.deploy.admin import Administrator
from silonorm.study import Study

# A site that has owed a reply for this long is shown as working on it.
BUSY_SECONDS = 20.0


class SitesAway(RunError):
    pass


class SiteWatch:
    def __init__(self) -> None:
        # Each silent site's last heartbeat. Asking it again is slow, and of no use before the next.
        self._silent: dict[str, float] = {}

    def jobs(self, admin: Administrator, sites: Collection[str]) -> dict[str, set[str]]:
        """By site, for those that answer."""
        found = {}
        for client in admin.session.get_system_info().client_info:
            if client.name in sites and self._silent.get(client.name) != client.last_connect_time:
                if (jobs := admin.jobs_at(client.name)) is None:
                    self._silent[client.name] = client.last_connect_time
                else:
                    found[client.name] = jobs
        return found


def require_sites(admin: Administrator, study: Study, needed: int) -> None:
    """FLARE would keep a job waiting for its sites, without a word."""
    online = SiteWatch().jobs(admin, study.site_names)
    if len(online) < needed:
        offline = ", ".join(site for site in study.site_names if site not in online)
        raise SitesAway(f"Not connected to the server: {offline}. Repeat the command when they are.")


def sites_line(
    sites: Iterable[str], bulletin: Bulletin, offline: Collection[str], left_out: Collection[str]
) -> str:
    """Sites that are alike stand together."""
    alike = defaultdict(list)
    for site in sites:
        state = "working" if bulletin.awaited.get(site, 0) > BUSY_SECONDS else "ready"
        state = "offline" if site in offline else "online, but not in this job" if site in left_out else state
        alike[f"{state} ({bulletin.devices[site]})" if site in bulletin.devices else state].append(site)
    return "; ".join(f"{', '.join(names)}: {state}" for state, names in alike.items())
