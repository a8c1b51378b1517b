"""The server's requests as FLARE tasks, one for each site, or as direct calls where those are quick."""

import math
import queue
import time
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedTopic, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.apis.signal import Signal
from nvflare.apis.utils.task_utils import get_filters
from nvflare.fuel.utils.memory_utils import cleanup_memory

from silonorm.core.errors import RunError
from silonorm.core.files import natural_order
from silonorm.federation.messages import Describe, Evaluate, Inbox, Message, Prepare, Rehearse
from silonorm.flare.aggregator import INBOX, SITE, ReplyAggregator
from silonorm.flare.internals import forget_resends, simulated_sites_running
from silonorm.flare.simulator import Simulation
from silonorm.flare.wire import LARGE_BYTES, TAKE_TURNS, TASK_BYTES, TASK_IS_READY, Turns, to_shareable

# A request that costs one round trip: the server calls the site, and the answer is the reply.
#
# A FLARE task costs three, to fetch, check and submit. The call goes to the handler by which a
# site runs any task, so the site's filters and audit log apply as ever. The server's would not.


# Nothing retries a call or shows that it has arrived, so one that takes longer is sent again as a task.
PATIENCE_SECONDS = 10.0

_UNDELIVERED = {
    ReturnCode.COMMUNICATION_ERROR,
    ReturnCode.ERROR,
    ReturnCode.TIMEOUT,
    ReturnCode.TOPIC_UNKNOWN,
    ReturnCode.SERVICE_UNAVAILABLE,
}


def server_has_filters(task_name: str, fl_ctx: FLContext) -> bool:
    """They run only on tasks."""
    config = fl_ctx.get_prop(FLContextKey.RUNNER).config
    return bool(
        get_filters("task_data_filters", fl_ctx, config.task_data_filters, task_name, FilterKey.OUT)
        or get_filters("task_result_filters", fl_ctx, config.task_result_filters, task_name, FilterKey.IN)
    )


def call_directly(site: str, task_name: str, request: Shareable, fl_ctx: FLContext) -> Shareable | None:
    """None if no answer came."""
    request.set_header(ReservedHeaderKey.TASK_NAME, task_name)
    request.set_header(ReservedHeaderKey.TASK_ID, str(uuid.uuid4()))
    replies = fl_ctx.get_engine().send_aux_request(
        [site], ReservedTopic.DO_TASK, request, PATIENCE_SECONDS, fl_ctx, optional=True
    )
    reply = (replies or {}).get(site)
    return None if reply is None or reply.get_return_code() in _UNDELIVERED else reply


# The coordinator's requests as FLARE tasks, one for each site, or as direct calls where those are quick.


# How often a quiet server looks for an abort, and for sites that are gone.
CHECK_SECONDS = 1.0
# A site that leaves its tasks unfetched for this long is offline. A site that is up looks every few seconds.
OFFLINE_SECONDS = 20.0
# Added to the timeout of a job's first request, which also waits for the sites' processes to start.
START_UP_SECONDS = 120.0

# None stands for a direct call that got no answer.
_Results = queue.SimpleQueue[tuple[str, Shareable | None]]


@dataclass
class FlareTransport:
    controller: Controller
    aggregator: ReplyAggregator
    abort_signal: Signal
    fl_ctx: FLContext
    min_sites: int
    turns: Turns
    simulation: Simulation | None

    def __post_init__(self) -> None:
        self.sites_stay_up = not self.simulation or self.simulation.sites_stay_up
        self._in_job = {client.name for client in self.fl_ctx.get_engine().get_clients()}
        self._started: set[str] = set()
        self._silent_since: dict[str, float] = {}
        # Each site and kind of request whose last reply was small and came soon.
        self._quick: set[tuple[str, str]] = set()
        # For each site that owes a reply, when it was first asked.
        self._asked_since: dict[str, float] = {}
        self._callers = ThreadPoolExecutor(max(len(self._in_job), 1))

    def ask(self, requests: Mapping[str, Message], inbox: Inbox, timeout: float) -> None:
        start = time.monotonic()
        deadline = start + timeout + (0 if self._started else START_UP_SECONDS)
        self.fl_ctx.set_prop(INBOX, inbox, private=True, sticky=False)
        self.aggregator.reset(self.fl_ctx)
        self._asked_since = dict.fromkeys(requests, start) | self._asked_since
        for site in sorted(requests.keys() - self._in_job):
            inbox.fail(site, "it was not connected when the job started")
        may_close_early = not self.simulation and not any(map(_must_reach, requests.values()))
        largest = max(request.size for request in requests.values())
        results: _Results = queue.SimpleQueue()
        tasks = {}
        for site in filter(self._in_job.__contains__, requests):
            if self._may_call(site, requests[site]):
                self._call(site, requests[site], results)
            else:
                tasks[site] = self._send(site, requests[site], results)
            self._quick.discard((site, requests[site].header.kind))
        try:
            self.wake(tasks, len(tasks) > self.turns.at_once, largest)
            while inbox.waiting_for and (left := deadline - time.monotonic()) > 0:
                self._stop_if_told(inbox)
                try:
                    site, result = results.get(timeout=min(left, CHECK_SECONDS))
                except queue.Empty:
                    self._give_up_on_dead_processes(inbox)
                else:
                    if result is None:
                        tasks[site] = self._send(site, requests[site], results)
                        self.wake([site], False, largest)
                        continue
                    if _is_small(result) and time.monotonic() - start < PATIENCE_SECONDS / 2:
                        self._quick.add((site, requests[site].header.kind))
                    self._take(site, result)
                if may_close_early:
                    self._give_up_on_offline_sites(inbox)
            # Later requests do not wait for a site that has let the time run out, unless it fetches them.
            self._silent_since |= dict.fromkeys(inbox.waiting_for, -math.inf)
        finally:
            self.fl_ctx.remove_prop(INBOX)
            for task in tasks.values():
                self._withdraw(task)

    def awaited(self) -> dict[str, float]:
        """For how many seconds each site has owed a reply. Any thread may ask."""
        now = time.monotonic()
        return {site: now - since for site, since in self._asked_since.copy().items()}

    def close(self) -> None:
        self._callers.shutdown(wait=False, cancel_futures=True)

    def wake(self, sites: Iterable[str], take_turns: bool = False, task_bytes: int = 0) -> None:
        """Make the sites fetch a task now. They also poll, slowly, in case this is lost."""
        if listening := self._listening(sites):
            word, fl_ctx = Shareable({TAKE_TURNS: take_turns, TASK_BYTES: task_bytes}), self.fl_ctx
            fl_ctx.get_engine().send_aux_request(listening, TASK_IS_READY, word, 0, fl_ctx, optional=True)

    def _take(self, site: str, result: Shareable) -> None:
        self._asked_since.pop(site, None)
        self.fl_ctx.set_prop(SITE, site, private=True, sticky=False)
        self.aggregator.accept(result, self.fl_ctx)
        if self.turns.is_held_by(site):
            # FLARE keeps what it downloaded in reference cycles, and malloc keeps what each thread freed.
            cleanup_memory()
            self.turns.end(site)

    def _listening(self, sites: Iterable[str]) -> list[str]:
        """A site listens from its first task on, unless it shares a simulator thread with others."""
        return sorted(self._started.intersection(sites)) if self.sites_stay_up else []

    def _may_call(self, site: str, request: Message) -> bool:
        kind = request.header.kind
        is_quick = (site, kind) in self._quick and request.size <= LARGE_BYTES and not _must_reach(request)
        return is_quick and self.sites_stay_up and not server_has_filters(kind, self.fl_ctx)

    def _call(self, site: str, request: Message, results: _Results) -> None:
        def call() -> None:
            reply = None
            try:
                reply = call_directly(site, request.header.kind, to_shareable(request), self.fl_ctx)
            finally:
                results.put((site, reply))

        self._callers.submit(call)

    def _send(self, site: str, request: Message, results: _Results) -> Task:
        def sent(client_task: ClientTask, fl_ctx: FLContext) -> None:
            self._started.add(site)
            self._silent_since.pop(site, None)

        def received(client_task: ClientTask, fl_ctx: FLContext) -> None:
            forget_resends(client_task.task)
            results.put((site, client_task.result))
            client_task.result = None

        task = Task(
            request.header.kind, to_shareable(request), after_task_sent_cb=sent, result_received_cb=received
        )
        self._silent_since.setdefault(site, time.monotonic())
        # Not `broadcast`, which copies the model and gives every site the same message.
        self.controller.send(task, self.fl_ctx, targets=[site])
        return task

    def _withdraw(self, task: Task) -> None:
        with task.cb_lock:
            forget_resends(task)
            if task.completion_status is None:
                self.controller.cancel_task(task)
            # A task is part of a reference cycle, and would hold its model until the next collection.
            task.data = Shareable()

    def _stop_if_told(self, inbox: Inbox) -> None:
        if self.simulation and self.simulation.is_interrupted():
            raise RunError("Interrupted.")
        if self.abort_signal.triggered:
            waiting = ", ".join(sorted(inbox.waiting_for, key=natural_order))
            raise RunError(
                f"FLARE stopped the job while waiting for {waiting}: an abort, or a site's process ended."
            )

    def _give_up_on_dead_processes(self, inbox: Inbox) -> None:
        if self.simulation:
            for site in sorted(set(self._listening(inbox.waiting_for)) - simulated_sites_running()):
                inbox.fail(site, "its process ended. It may have run out of memory")

    def _give_up_on_offline_sites(self, inbox: Inbox) -> None:
        """Only once the round has enough replies: a site that it needs has the whole timeout to come back."""
        waiting, now = sorted(inbox.waiting_for), time.monotonic()
        last_signs = (max(self._silent_since.get(site, now), self.turns.last_asked(site)) for site in waiting)
        enough = len(self.aggregator.aggregate(self.fl_ctx)["sites"]) >= self.min_sites
        if enough and all(now - sign > OFFLINE_SECONDS for sign in last_signs):
            for site in waiting:
                inbox.fail(site, "it did not fetch its task: it is offline, or busy with an earlier one")


def _is_small(result: Shareable) -> bool:
    arrays = result.get("DXO", {}).get("data") or {}
    return sum(getattr(array, "nbytes", 0) for array in arrays.values()) <= LARGE_BYTES


def _must_reach(request: Message) -> bool:
    """The first request and the last, which hands a site its model, are worth the whole timeout."""
    header = request.header
    return isinstance(header, Prepare | Describe | Rehearse) or (
        isinstance(header, Evaluate) and header.split == "test"
    )
