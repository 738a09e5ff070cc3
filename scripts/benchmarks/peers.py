"""The other tools, as their own docs run them. This file runs in their environment, without shardmill."""

import sys
import time


def datatrove(source: str, tokenizer: str, eos: str, out: str, cores: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(out, tokenizer_name_or_path=tokenizer, eos_token=eos, shuffle_documents=False)
    LocalPipelineExecutor(
        [JsonlReader(source), writer], tasks=int(cores), workers=int(cores), logging_dir=f"{out}/logs"
    ).run()


def minhash(source: str, out: str, cores: str) -> None:
    """Its four stages, at their defaults: 5-word shingles in 14 bands of 8. The last writes only what it removes."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    removed = JsonlWriter(f"{out}/removed", compression=None)
    stages = [
        ([JsonlReader(source), dedup.MinhashDedupSignature(f"{out}/signatures")], int(cores)),
        ([dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], dedup.MinhashConfig().num_buckets),
        ([dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/clusters")], 1),
        ([JsonlReader(source), dedup.MinhashDedupFilter(f"{out}/clusters", exclusion_writer=removed)], int(cores)),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        workers = min(tasks, int(cores))
        LocalPipelineExecutor(pipeline, tasks=tasks, workers=workers, logging_dir=f"{out}/logs/{number}").run()


def wids(*tars: str) -> None:
    from wids.wids import group_by_key
    from wids.wids_mmtar import MMIndexedTar

    start = time.perf_counter()
    for tar in tars:
        with open(tar, "rb") as file:
            group_by_key(MMIndexedTar(file).names())
    print(time.perf_counter() - start)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
