"""Recipes: several commands in one file, which run on one Ray and go on from wherever their datasets are.

The two public functions that take command lines are here, since parsing one needs all the other functions.
"""

import os

from shardmill.api import takes
from shardmill.base.errors import require
from shardmill.jobs.options import RunOptions, SubmitOptions
from shardmill.views.recipe_summary import RecipeSummary

_MOST_SUBMITTED_BYTES = 120_000  # Linux passes no longer argument to a process, and the command line is one


@takes(RunOptions)
def run(options: RunOptions) -> RecipeSummary:
    """Run the steps of a recipe that are not done. `set` gives its variables other values, as a dict or NAME=VALUE."""
    from shardmill.recipes.running import run_recipe

    return run_recipe(options)


@takes(SubmitOptions)
def submit(options: SubmitOptions) -> tuple[str, int | None]:
    """Send a command line through the Ray Jobs API. Gives the job's id and, after waiting, its exit status.

    The recipe of a `run` is read and checked here, and travels with the job.
    """
    from shardmill.cluster.submit import Submission, read_runtime_env

    words = list(map(os.fspath, options.arguments))
    if words[:1] == ["run"]:
        words = ["run", "--text", _recipe_to_send(words[1:]), *words[1:]]
    submission = Submission(options.address, words, read_runtime_env(options.runtime_env))
    status = submission.follow() if options.wait else None
    return submission.job_id, status


def _recipe_to_send(words: list[str]) -> str:
    import shlex

    from shardmill.flags import Command, function_arguments, require_lasting_places
    from shardmill.recipes.file import RecipeFile
    from shardmill.recipes.steps import parse_steps

    file = RecipeFile.of(RunOptions(**function_arguments(Command.of(run).parse(words))))
    for step in parse_steps(file):
        with step.line.named_in_errors():
            require_lasting_places(vars(step.options))
    require(
        len(shlex.quote(file.text).encode()) < _MOST_SUBMITTED_BYTES,
        f"{file.name} is over {_MOST_SUBMITTED_BYTES:,} bytes, the limit for `submit`. Name folders or patterns in "
        "place of single files, or run it on a machine of the cluster.",
    )
    return file.text
