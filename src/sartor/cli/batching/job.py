"""What is done to each file of a batch."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sartor import BackendError, Model, SartorError, TensorInfo
from sartor.cli import inputs, results
from sartor.cli.batching.finding import Item
from sartor.cli.labels import LabelFile
from sartor.cli.scaling import Scaling
from sartor.ir import Array

Outcome = dict[str, Array] | str  # the outputs, or why there are none


@dataclass(frozen=True)
class Job:
    """It is pickled for the workers of a cluster, and several threads may run it at once."""

    model: Model
    scaling: Scaling | None
    own_scalings: Mapping[str, Scaling]

    def run(self, path: Path, data: bytes) -> Outcome:
        """Each file starts from the model's first state. A failing back end ends the batch."""
        try:
            sources = inputs.from_bytes(self.model.inputs, path, data)
            feeds = inputs.prepare(self.model, sources, self.scaling, self.own_scalings)
            return self.model.stream().run({name: feed.array for name, feed in feeds.items()})
        except BackendError:
            raise
        except SartorError as error:
            return str(error)
        except MemoryError:
            return f"there is not enough memory for {path}"

    def run_here(self, items: Iterable[Item]) -> Generator[tuple[Item, Outcome]]:
        for item in items:
            data = contents(item)
            yield item, data if isinstance(data, str) else self.run(item.path, data)


def contents(item: Item) -> bytes | str:
    """The file's bytes, or why there are none."""
    try:
        return item.read()
    except SartorError as error:
        return str(error)


class Classifier:
    """Finds the classes that `sartor run` would show."""

    def __init__(
        self,
        infos: Sequence[TensorInfo],
        file: LabelFile | None,
        own: Mapping[str, LabelFile],
        top: int | None,
    ) -> None:
        self._infos, self._file, self._top = infos, file, top or results.DEFAULT_TOP
        self._own = {} if file else dict(own)
        self._ranks = not self._own and (file is not None or top is not None)
        self.remarks: dict[str, None] = {}

    def __call__(self, outputs: Mapping[str, Array]) -> list[dict[str, Any]]:
        found = []
        if self._ranks:
            found.append(results.best_classes(self._infos, outputs, self._file, self._top))
        for info in self._infos:
            if (file := self._own.get(info.name)) and outputs[info.name].size:
                if classes := results.labelled(info, outputs[info.name], file, self._top):
                    found.append(classes)
                else:  # it has warned, and once is enough
                    del self._own[info.name]
        self.remarks |= {each.remark: None for each in found if each.remark}
        return [
            {"output": each.output, "item": number} | {key: _finite(x) for key, x in row.items()}
            for each in found
            for number, rows in enumerate(each.items)
            for row in rows
        ]


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
