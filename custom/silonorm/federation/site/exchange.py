"""A site step that can stop in the middle to wait for the server, as FedTAN's does inside a backward pass.

It runs in a thread, but never at the same time as its caller, so nothing here is concurrent. The round's
requests are kept on disk, so that a new process can replay it. What a question holds is settled by the step.
"""

import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch

from silonorm.core.errors import RunError
from silonorm.core.files import read_tensors, write_tensors
from silonorm.core.tensors import Tensors
from silonorm.federation.messages import Answer, Message, Question, Train
from silonorm.federation.site.train import AskServer

RECORD_FORMAT = 1

# The queues of threads that wait for work. cuDNN keeps its plans by thread, so a new one starts slowly.
_idle_threads: list[SimpleQueue[Callable[[], None]]] = []


class _Abandoned(BaseException):
    """Unwinds a step whose round closed without it."""


class Exchanges:
    def __init__(self, train: Callable[[Message, AskServer], Message], folder: Path) -> None:
        self._train, self._folder = train, folder
        self._answers: SimpleQueue[Tensors | None] = SimpleQueue()
        # The step's next question, its reply, or its error.
        self._outcomes: SimpleQueue[Tensors | Message | BaseException] = SimpleQueue()
        self._is_waiting, self._answers_given, self._records = False, 0, True

    def take(self, request: Message, header: Train | Answer) -> Message:
        """Run the step until its next question, or to its end."""
        if isinstance(header, Train):
            shutil.rmtree(self._folder, ignore_errors=True)
            self._records = header.store
        elif not self._is_waiting or self._answers_given != header.exchange:
            self._replay(header)
        if self._records:
            position = 0 if isinstance(header, Train) else header.exchange + 1
            record = {"format": RECORD_FORMAT, "header": request.header_json}
            write_tensors(self._folder / f"{position}.safetensors", request.tensors, record)
        outcome = self._begin(request) if isinstance(header, Train) else self._answer(request.tensors)
        if not isinstance(outcome, Message):
            return Message(Question(**request.echo, exchange=self._answers_given), outcome)
        shutil.rmtree(self._folder, ignore_errors=True)
        return Message(outcome.header.model_copy(update=request.echo), outcome.tensors)

    def abandon(self) -> None:
        while self._is_waiting:
            self._answers.put(None)
            self._is_waiting = isinstance(self._outcomes.get(), dict)

    def _begin(self, request: Message) -> Tensors | Message:
        self.abandon()
        # An interruption can leave an answer unread.
        self._answers, self._outcomes, self._answers_given = SimpleQueue(), SimpleQueue(), 0
        try:
            tasks = _idle_threads.pop()
        except IndexError:
            tasks = SimpleQueue()
            threading.Thread(target=_serve, args=(tasks,), daemon=True).start()
        step = partial(self._train, request)
        tasks.put(partial(_run, step, self._answers, self._outcomes, torch.get_num_threads()))
        return self._next()

    def _answer(self, tensors: Tensors) -> Tensors | Message:
        self._answers_given += 1
        self._answers.put(tensors)
        return self._next()

    def _next(self) -> Tensors | Message:
        self._is_waiting = True
        outcome = self._outcomes.get()
        self._is_waiting = isinstance(outcome, dict)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _replay(self, header: Answer) -> None:
        start = self._recorded(0)
        if start.header.round != header.round:
            raise RunError(f"it was sent an answer for round {header.round}, which it did not start.")
        self._begin(start)
        while self._is_waiting and self._answers_given < header.exchange:
            self._answer(self._recorded(self._answers_given + 1).tensors)
        if not self._is_waiting:
            raise RunError(f"it was sent answer {header.exchange}, but asked no such question.")

    def _recorded(self, position: int) -> Message:
        tensors, header = read_tensors(self._folder / f"{position}.safetensors", RECORD_FORMAT)
        return Message.from_wire(header["header"], tensors)


def _run(step: Callable[..., Message], answers: SimpleQueue, outcomes: SimpleQueue, threads: int) -> None:
    def ask(question: Tensors) -> Tensors:
        # Other sites in this process use the global random stream meanwhile.
        random_state = torch.get_rng_state()
        outcomes.put(question)
        if (answer := answers.get()) is None:
            raise _Abandoned
        torch.set_rng_state(random_state)
        return answer

    torch.set_num_threads(threads)
    try:
        # Otherwise a GPU's backward passes share one thread, and one waiting site would block the rest.
        with torch.autograd.set_multithreading_enabled(False):
            outcomes.put(step(ask))
    except BaseException as error:
        outcomes.put(error)


def _serve(tasks: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        tasks.get()()
        _idle_threads.append(tasks)
