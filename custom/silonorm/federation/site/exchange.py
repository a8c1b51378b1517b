"""A site step that can stop in the middle to wait for the server, as FedTAN's does inside a backward pass.

It runs in a thread, but never at the same time as its caller, so nothing here is concurrent.
"""

import queue
import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from silonorm.core.errors import RunError
from silonorm.core.files import read_tensors, write_tensors
from silonorm.core.tensors import Tensors
from silonorm.federation.messages import Answer, Message, Question, Train
from silonorm.federation.site.train import AskServer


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


# A round in which the site puts questions to the server. It outlives the process that started it.


RECORD_FORMAT = 1


class Exchanges:
    def __init__(self, train: Callable[[Message, AskServer], Message]) -> None:
        self._train = train
        self._conversation = Conversation()
        self._records = True

    def start(self, request: Message, header: Train, folder: Path) -> Message:
        """The round's requests are kept in `folder`, so that a new process can replay it."""
        shutil.rmtree(folder, ignore_errors=True)
        self._records = header.store
        self._record(request, 0, folder)
        return self._reply(request, self._begin(request), folder)

    def go_on(self, request: Message, header: Answer, folder: Path) -> Message:
        if not self._conversation.is_running or self._conversation.answers_given != header.exchange:
            self._replay(header, folder)
        self._record(request, header.exchange + 1, folder)
        return self._reply(request, self._conversation.answer(request.tensors), folder)

    def abandon(self) -> None:
        self._conversation.abandon()

    def _begin(self, request: Message) -> Tensors | Message:
        self.abandon()
        self._conversation = Conversation()
        return self._conversation.start(partial(self._train, request))

    def _replay(self, header: Answer, folder: Path) -> None:
        start = _recorded(0, folder)
        if start.header.round != header.round:
            raise RunError(f"it was sent an answer for round {header.round}, which it did not start.")
        outcome = self._begin(start)
        for position in range(1, header.exchange + 1):
            if not isinstance(outcome, Message):
                outcome = self._conversation.answer(_recorded(position, folder).tensors)
        if isinstance(outcome, Message):
            raise RunError(f"it was sent answer {header.exchange}, but asked no such question.")

    def _reply(self, request: Message, outcome: Tensors | Message, folder: Path) -> Message:
        if not isinstance(outcome, Message):
            return Message(Question(**request.echo, exchange=self._conversation.answers_given), outcome)
        shutil.rmtree(folder, ignore_errors=True)
        return Message(outcome.header.model_copy(update=request.echo), outcome.tensors)

    def _record(self, request: Message, position: int, folder: Path) -> None:
        if self._records:
            header = {"format": RECORD_FORMAT, "header": request.header_json}
            write_tensors(folder / f"{position}.safetensors", request.tensors, header)


def _recorded(position: int, folder: Path) -> Message:
    tensors, header = read_tensors(folder / f"{position}.safetensors", RECORD_FORMAT)
    return Message.from_wire(header["header"], tensors)
