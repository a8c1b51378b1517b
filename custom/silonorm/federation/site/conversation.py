"""A site step that can stop in the middle to wait for the server, as FedTAN's does inside a backward pass.

It runs in a thread, but never at the same time as its caller, so nothing here is concurrent.
"""

import queue
import threading
from collections.abc import Callable
from functools import partial

import torch

from silonorm.core.tensors import Tensors
from silonorm.federation.protocol.messages import Message
from silonorm.federation.site.step import AskServer


class _Abandoned(BaseException):
    """Unwinds a step whose round closed without it."""


# The queues of threads that wait for work. cuDNN keeps its plans by thread, so a new one starts slowly.
_idle_threads: list[queue.SimpleQueue[Callable[[], None]]] = []


def _in_a_thread(work: Callable[[], None]) -> None:
    try:
        tasks = _idle_threads.pop()
    except IndexError:
        tasks = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(tasks,), daemon=True).start()
    tasks.put(work)


def _serve(tasks: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        tasks.get()()
        _idle_threads.append(tasks)


class Conversation:
    def __init__(self) -> None:
        self.is_running = False
        self.answers_given = 0
        self._answers: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Tensors | Message | BaseException] = queue.SimpleQueue()

    def start(self, step: Callable[[AskServer], Message]) -> Tensors | Message:
        """The step's first question, or its result."""
        self.is_running = True
        _in_a_thread(partial(self._run, step, torch.get_num_threads()))
        return self._next()

    def answer(self, tensors: Tensors) -> Tensors | Message:
        self.answers_given += 1
        self._answers.put(tensors)
        return self._next()

    def abandon(self) -> None:
        while self.is_running:
            self._answers.put(None)
            self.is_running = isinstance(self._outcomes.get(), dict)

    def _next(self) -> Tensors | Message:
        outcome = self._outcomes.get()
        self.is_running = isinstance(outcome, dict)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _run(self, step: Callable[[AskServer], Message], threads: int) -> None:
        torch.set_num_threads(threads)
        try:
            # Otherwise a GPU's backward passes share one thread, and one waiting site would block the rest.
            with torch.autograd.set_multithreading_enabled(False):
                self._outcomes.put(step(self._ask))
        except BaseException as error:
            self._outcomes.put(error)

    def _ask(self, question: Tensors) -> Tensors:
        # Other sites in this process use the global random stream meanwhile.
        random_state = torch.get_rng_state()
        self._outcomes.put(question)
        answer = self._answers.get()
        if answer is None:
            raise _Abandoned
        torch.set_rng_state(random_state)
        return answer
