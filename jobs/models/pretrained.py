"""Loading a transformers model on a worker, and running it on that worker's device."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shardmill.base.arrays import Array, Lazy
from shardmill.base.errors import DataError, ShardmillError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.models.hub import downloading
from shardmill.jobs.options import Precision


@dataclass(kw_only=True)
class Pretrained(Lazy):
    """A transformers model in a folder, or at a commit on the Hub. A subclass loads it on first use."""

    name: str
    revision: str | None
    trust_remote_code: bool
    precision: Precision

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @cached_property
    def is_on_a_gpu(self) -> bool:
        """Ray shows a worker just the GPU that it has been given."""
        import torch

        return torch.cuda.is_available()

    @property
    def _from_the_hub(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Keep transformers quiet, and turn its failure into a `DataError` unless the machine is to blame."""
        quieten_transformers()
        try:
            with downloading() if self.revision else contextlib.nullcontext():
                yield
        except ShardmillError:
            raise
        except Exception as error:
            raise self._unloadable(error) from None

    def _unloadable(self, error: Exception) -> DataError:
        raise_if_machine_fault(error)
        cause = str(error).strip().replace("the argument `trust_remote_code=True`", "--trust-remote-code")
        if isinstance(error, pickle.UnpicklingError):  # PyTorch's own message advises loading it without the guard
            cause = "its weights are damaged, or are a pickle with more than tensors, which could run any code."
        return DataError(f"The model {self.name} cannot be loaded: {cause}")

    def _load(self, model_class: Any, **options: Any) -> tuple[Any, list[str]]:
        """The model on its device, and the weights that its checkpoint lacks. Those are random."""
        import torch

        # Else loading pickled weights asks a service of the Hub to open a pull request that converts them.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")
        model, report = model_class.from_pretrained(
            self.name, dtype=torch.float32, weights_only=True, output_loading_info=True, **self._from_the_hub, **options
        )
        return model.to("cuda" if self.is_on_a_gpu else "cpu").eval(), sorted(report["missing_keys"])

    def _on_the_device(self, array: Array) -> Any:
        import torch

        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to("cuda", non_blocking=True) if self.is_on_a_gpu else tensor

    def _at_its_precision(self) -> contextlib.AbstractContextManager[Any]:
        import torch

        if (precision := self._precision) == "float32":
            return contextlib.nullcontext()
        return torch.autocast("cuda" if self.is_on_a_gpu else "cpu", getattr(torch, precision))

    @cached_property
    def _precision(self) -> Precision:
        if self.precision != "auto":
            return self.precision
        return self._half_precision() if self.is_on_a_gpu else "float32"

    def _half_precision(self) -> Precision:
        """bfloat16 is preferred to float16, in which activations can overflow."""
        import torch

        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def quieten_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def read_config(path: str) -> dict[str, Any]:
    """A model's config.json, read without the seconds that importing transformers takes. Empty if there is none."""
    try:
        config = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise DataError(f"The model cannot be loaded, since {path} is not valid JSON: {error}.") from None
    return config if isinstance(config, dict) else {}


def helper_threads(is_on_a_gpu: bool) -> int:
    """How many threads prepare a model's inputs: one without a GPU, since each core then has a worker of its own."""
    return min(len(os.sched_getaffinity(0)), 16) if is_on_a_gpu else 1
