"""The coordinator's requests as FLARE tasks, one for each site."""

import queue
import time
from collections.abc import Iterable, Mapping

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from silonorm.errors import RunError
from silonorm.federation.messages import Message, Prepare
from silonorm.federation.transport import Inbox
from silonorm.flare.aggregator import INBOX, SITE, ReplyAggregator
from silonorm.flare.simulation import Simulation
from silonorm.flare.wire import ARE_YOU_THERE, TASK_IS_READY, to_shareable

# After this long without any reply, the server asks the sites that it waits for whether they are there.
ROLL_CALL_SECONDS = 2.0
# A site that has missed every roll call for this long is offline.
OFFLINE_SECONDS = 20.0
# Added to the timeout of a job's first request, which also waits for the sites' processes to start.
START_UP_SECONDS = 120.0

_Results = queue.SimpleQueue[tuple[str, Shareable]]


class FlareTransport:
    def __init__(
        self,
        controller: Controller,
        aggregator: ReplyAggregator,
        abort_signal: Signal,
        fl_ctx: FLContext,
        *,
        min_sites: int,
        simulation: Simulation | None,
    ) -> None:
        self._controller = controller
        self._aggregator = aggregator
        self._abort_signal = abort_signal
        self._fl_ctx = fl_ctx
        self._min_sites = min_sites
        self._simulation = simulation
        self._in_job = {client.name for client in fl_ctx.get_engine().get_clients()}
        self._started: set[str] = set()
        self._silent_since: dict[str, float] = {}

    def ask(self, requests: Mapping[str, Message], inbox: Inbox, timeout: float) -> None:
        deadline = time.monotonic() + timeout + (0 if self._started else START_UP_SECONDS)
        self._fl_ctx.set_prop(INBOX, inbox, private=True, sticky=False)
        self._aggregator.reset(self._fl_ctx)
        for site in sorted(requests.keys() - self._in_job):
            inbox.fail(site, "it was not connected when the job started")
        results: _Results = queue.SimpleQueue()
        tasks = {site: self._send(site, requests[site], results) for site in requests if site in self._in_job}
        try:
            self.wake(tasks)
            while inbox.waiting_for and (left := deadline - time.monotonic()) > 0:
                self._stop_if_told(inbox)
                try:
                    site, result = results.get(timeout=min(left, ROLL_CALL_SECONDS))
                except queue.Empty:
                    self._call_roll(self._listening(inbox.waiting_for))
                else:
                    self._silent_since.pop(site, None)
                    self._fl_ctx.set_prop(SITE, site, private=True, sticky=False)
                    self._aggregator.accept(result, self._fl_ctx)
                self._give_up_on_offline_sites(requests, inbox)
        finally:
            self._fl_ctx.remove_prop(INBOX)
            for task in tasks.values():
                self._withdraw(task)

    def wake(self, sites: Iterable[str]) -> None:
        """Make the sites fetch a task now. They also poll, slowly, in case this is lost."""
        if listening := self._listening(sites):
            engine = self._fl_ctx.get_engine()
            engine.send_aux_request(listening, TASK_IS_READY, Shareable(), 0, self._fl_ctx, optional=True)

    def _listening(self, sites: Iterable[str]) -> list[str]:
        """A site listens from its first task on, unless it shares a simulator thread with others."""
        if self._simulation and not self._simulation.sites_stay_up:
            return []
        return sorted(self._started.intersection(sites))

    def _send(self, site: str, request: Message, results: _Results) -> Task:
        def sent(client_task: ClientTask, fl_ctx: FLContext) -> None:
            self._started.add(site)
            self._silent_since.pop(site, None)

        def received(client_task: ClientTask, fl_ctx: FLContext) -> None:
            _forget_resends(client_task.task)
            results.put((site, client_task.result))
            client_task.result = None

        task = Task(
            request.header.kind, to_shareable(request), after_task_sent_cb=sent, result_received_cb=received
        )
        # Not `broadcast`, which copies the model and gives every site the same message.
        self._controller.send(task, self._fl_ctx, targets=[site])
        return task

    def _withdraw(self, task: Task) -> None:
        with task.cb_lock:
            _forget_resends(task)
            if task.completion_status is None:
                self._controller.cancel_task(task)
            # A task is part of a reference cycle, and would hold its model until the next collection.
            task.data = Shareable()

    def _stop_if_told(self, inbox: Inbox) -> None:
        if self._abort_signal.triggered or (self._simulation and self._simulation.is_orphaned()):
            waiting = ", ".join(sorted(inbox.waiting_for))
            raise RunError(
                f"FLARE stopped the job while waiting for {waiting}: an abort, or a site's process ended."
            )

    def _call_roll(self, sites: list[str]) -> None:
        if not sites:
            return
        asked = time.monotonic()
        replies = self._fl_ctx.get_engine().send_aux_request(
            sites, ARE_YOU_THERE, Shareable(), ROLL_CALL_SECONDS, self._fl_ctx, optional=True
        )
        for site in sites:
            reply = (replies or {}).get(site)
            if reply is not None and reply.get_return_code() == ReturnCode.OK:
                self._silent_since.pop(site, None)
            else:
                self._silent_since.setdefault(site, asked)

    def _give_up_on_offline_sites(self, requests: Mapping[str, Message], inbox: Inbox) -> None:
        """A real site that the round needs has the whole timeout to come back. A simulated one cannot."""
        now = time.monotonic()
        waiting = set(inbox.waiting_for)
        offline = {site for site in waiting if now - self._silent_since.get(site, now) > OFFLINE_SECONDS}
        can_do_without = (
            offline == waiting
            and len(self._aggregator.aggregate(self._fl_ctx)["sites"]) >= self._min_sites
            and not any(isinstance(requests[site].header, Prepare) for site in offline)
        )
        if self._simulation or can_do_without:
            for site in sorted(offline):
                inbox.fail(site, "its process ended" if self._simulation else "it is offline")


def _forget_resends(task: Task) -> None:
    """FLARE can list a task that it sent again twice, and its monitor thread then dies removing it."""
    del task.client_tasks[1:]
