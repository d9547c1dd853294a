"""What is done to each file of a batch."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sartor import BackendError, Model, SartorError
from sartor.ir import Array
from sartor.tools.batch.finding import Item
from sartor.tools.data import inputs, samples
from sartor.tools.data.scaling import Scaling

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
            return self.model.stream().run(samples.arrays(feeds))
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
