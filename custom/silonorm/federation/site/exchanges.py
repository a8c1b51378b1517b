"""A round in which the site puts questions to the server. It outlives the process that started it."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from silonorm.core.errors import RunError
from silonorm.core.files import read_tensors, write_tensors
from silonorm.core.tensors import Tensors
from silonorm.federation.protocol.messages import Answer, Message, Question, Train
from silonorm.federation.site.conversation import Conversation
from silonorm.federation.site.step import AskServer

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
