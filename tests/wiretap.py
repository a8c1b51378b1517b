"""Run a study with real sites and a real server, and watch or disturb what passes between them."""

from safetensors.torch import load_file

from silonorm.federation.local import LocalTransport
from silonorm.federation.server.run import Run
from silonorm.federation.site.site import Site


class Wiretap(LocalTransport):
    """`meddle(site, request, reply)` returns the reply to deliver, or None for one that is lost."""

    def __init__(self, study, folder, meddle=None, forgetful=False):
        super().__init__(study, folder)
        self.study, self.folder, self.meddle, self.forgetful = study, folder, meddle, forgetful
        self.sites_stay_up = not forgetful
        self.traffic = []

    def ask(self, requests, inbox, timeout):
        # Last site first, since the order of replies must not matter.
        for name, request in reversed(requests.items()) if self.forgetful else requests.items():
            if self.forgetful:
                self.sites[name].abandon_round()
                self.sites[name] = Site(self.study, name, self.folder / "sites" / name, simulated=True)
            reply = self.sites[name].handle(request)
            if self.meddle:
                reply = self.meddle(name, request, reply)
            if reply is not None:
                self.traffic.append((name, request, reply))
                inbox.accept(name, reply)

    def run(self, resume=False):
        try:
            self.summary = Run(self.study, self.folder, self, resume=resume).run()
        finally:
            self.close()
        return self

    def replies(self, kind, site=None):
        return [
            reply for name, _, reply in self.traffic if reply.header.kind == kind and site in (None, name)
        ]

    def requests(self, kind, site=None):
        return [sent for name, sent, _ in self.traffic if sent.header.kind == kind and site in (None, name)]


def all_models(folder):
    """The global model and every site's own, as one set of named tensors."""
    return {
        f"{path.parent.relative_to(folder)}:{name}": tensor
        for path in [folder / "model.safetensors", *folder.glob("sites/*/model.safetensors")]
        for name, tensor in load_file(path).items()
    }
