"""Limits under which a few dozen rows need many units in every stage. The driver alone reads them."""

SMALL = {
    "shardmill.jobs.frame.shuffle.UNIT_RECORDS": 8,
    "shardmill.jobs.frame.shuffle.MOST_RUNS": 2,
    "shardmill.jobs.frame.shuffle.RUNS_COMBINED": 2,
    "shardmill.jobs.export.staging.CHUNK_BYTES": 4096,
}


def script(job, arguments, preparation="", limits=SMALL):
    """A program that runs one job under these limits."""
    settings = [f"import {name.rpartition('.')[0]}; {name} = {value}" for name, value in limits.items()]
    return "\n".join([*settings, preparation, f"shardmill.{job}(**{arguments!r})"])
