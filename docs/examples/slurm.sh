#!/usr/bin/env bash
# Start Ray on an allocation and run one job on it. Not run: check it against your site's rules.
#   sbatch slurm.sh tokenize /shared/corpus --tokenizer openai-community/gpt2 --out /shared/gpt2
# A job that is pre-empted and requeued resumes.
#SBATCH --nodes=8 --ntasks-per-node=1 --exclusive --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
address=$(hostname):6379

ray start --head --port=6379 --include-dashboard=false
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" ray start --address="$address" --block &
fi
shardmill "$@" --address "$address"
