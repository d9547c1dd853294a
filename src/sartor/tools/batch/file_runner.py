"""Runs the model on one input file of a batch."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sartor import BackendError, Model, SartorError
from sartor.ir import Array
from sartor.tools.batch.input_files import InputFile
from sartor.tools.data import inputs
from sartor.tools.data.scaling import Scaling

Outcome = dict[str, Array] | str  # a file's outputs, or an error message


@dataclass(frozen=True)
class FileRunner:
    """A model and the pixel scaling for its inputs.

    It is pickled for the workers of a cluster, and several threads may use it at once.
    """

    model: Model
    scaling: Scaling | None  # from --mean and --std
    model_scalings: Mapping[str, Scaling]  # from the model's metadata, by input

    def run(self, path: Path, data: bytes) -> Outcome:
        """Returns the outputs for one file, or the message that says why there are none.

        A stateful model starts each file from its initial state. A back end's error is raised,
        since it would fail every other file too.
        """
        try:
            sources = inputs.from_bytes(self.model.inputs, path, data)
            feeds = inputs.prepare(self.model, sources, self.scaling, self.model_scalings)
            return self.model.stream().run(inputs.arrays(feeds))
        except BackendError:
            raise
        except SartorError as error:
            return str(error)
        except MemoryError:
            return f"there is not enough memory for {path}"

    def run_locally(self, items: Iterable[InputFile]) -> Generator[tuple[InputFile, Outcome]]:
        for item in items:
            data = read_or_error(item)
            yield item, data if isinstance(data, str) else self.run(item.path, data)


def read_or_error(item: InputFile) -> bytes | str:
    """Returns the file's bytes, or the message that says why it cannot be read."""
    try:
        return item.read()
    except SartorError as error:
        return str(error)
