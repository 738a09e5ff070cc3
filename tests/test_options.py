"""Functions, commands and their help agree with each other."""

import inspect
import shlex

import pytest
from click.testing import CliRunner

import shardmill
from shardmill.commands import cli
from tests.helpers import HERE, write_texts

JOBS = ["tokenize", "sft", "records", "index", "bank", "embed", "export", "import"]
JOBS += ["annotate", "dedup", "decontaminate", "select"]
ONLY_FLAGS = {"as_json", "num_proc", "streaming"}


def arguments_of(command):
    return inspect.signature(getattr(shardmill, command.replace("import", "import_"))).parameters


@pytest.mark.parametrize("command", JOBS)
def test_a_job_has_a_flag_for_each_argument(command):
    assert {parameter.name for parameter in cli.commands[command].params} - ONLY_FLAGS == set(arguments_of(command))


@pytest.mark.parametrize("command", cli.commands)
def test_help_explains_every_flag_once_and_ends_with_an_example_that_parses(command):
    lines = CliRunner().invoke(cli, [command, "--help"]).output.splitlines()
    options = [parameter for parameter in cli.commands[command].params if parameter.param_type_name == "option"]
    assert [line.split()[0] for line in lines if line.startswith("  --")] == [option.opts[0] for option in options]
    assert all(len(option.help.split()) >= 3 for option in options)
    headings = [line for line in lines if line.endswith(":") and not line.startswith(" ")]
    assert len(headings) == len(set(headings)) and lines[-2] == "Example:"
    program, name, *words = shlex.split(lines[-1])
    assert (program, name) == ("shardmill", command)
    cli.commands[command].make_context(command, words)


def test_none_is_the_default_where_the_first_release_took_it_so(tmp_path):
    source = write_texts(tmp_path / "a.jsonl", ["rye"])
    first = shardmill.records(source, out=tmp_path / "out", **HERE)
    unset = dict.fromkeys(("max_samples", "encoding", "skip_lines", "append", "overwrite", "skip_errors", "dry_run"))
    again = shardmill.records(source, out=tmp_path / "out", **unset, **HERE)
    assert (again.status, again.fingerprint) == ("unchanged", first.fingerprint)


def test_a_misspelt_argument_is_refused(tmp_path):
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_sample'"):
        shardmill.records("a.jsonl", out=tmp_path, max_sample=1)
