"""The race in FLARE's own class, forced by the line that it logs between dropping and listing."""

from threading import Thread
from types import SimpleNamespace

from nvflare.fuel.f3.endpoint import Endpoint
from nvflare.fuel.f3.sfm import sfm_endpoint
from nvflare.fuel.f3.sfm.sfm_conn import SfmConnection

from silonorm.flare.resources import Reconnections


def connections_left_when_the_stale_one_ends(monkeypatch):
    """FLARE takes the site as gone if there are none."""
    site = sfm_endpoint.SfmEndpoint(Endpoint("hospital-a"))
    stale, new = (
        SfmConnection(SimpleNamespace(name=name, close=lambda: None), Endpoint("server"))
        for name in ("stale", "new")
    )
    left = []

    def end_stale():
        site.remove_connection(stale)
        left.extend(each.get_name() for each in site.connections)

    ending = Thread(target=end_stale)
    monkeypatch.setattr(sfm_endpoint.log, "info", lambda _: ending.start() or ending.join(0.5))
    site.add_connection(stale)
    site.add_connection(new)
    ending.join()
    return left


def test_a_site_that_reconnects_never_counts_as_gone(monkeypatch):
    stock = sfm_endpoint.SfmEndpoint.remove_connection
    monkeypatch.setattr(sfm_endpoint.SfmEndpoint, "remove_connection", stock)
    assert connections_left_when_the_stale_one_ends(monkeypatch) == [], "FLARE no longer needs our help"
    Reconnections()
    assert connections_left_when_the_stale_one_ends(monkeypatch) == ["new"]
