"""What `RowJob` and a job's `prepare` function hand each other on the driver."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from shardmill.formats.dataset import Dataset
from shardmill.jobs.functions.user_code import UserFunction
from shardmill.jobs.inputs.rows import Row
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.tokenizer.loading import LoadedTokenizer


@dataclass(frozen=True)
class Planning:
    """What a job may look at while it prepares its recipe."""

    first_rows: Callable[[], list[Row]]  # as the recipe will get them, after --where and --map
    followed: Dataset | None  # the dataset that is appended to, or whose command may be repeated
    unfinished_options: dict[str, Any]  # of a run that may be resumed
    function: UserFunction | None  # of --map


@dataclass
class Prepared:
    """A job's recipe, with what the job has resolved from its options, such as the id that `--eos-token` names."""

    recipe: Recipe
    _: KW_ONLY
    tokenizer: LoadedTokenizer | None = None
    fixed: dict[str, Any] = field(default_factory=dict)  # resolved values that every append must repeat
    resolved: dict[str, Any] = field(default_factory=dict)  # other resolved values that shape this run's rows
    revision: int = 1  # as in `Request`
    has_special_text: Sequence[bool] = ()  # for each item of the first rows, whether it holds a special token's text
