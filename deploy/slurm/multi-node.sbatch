#!/bin/bash
#SBATCH --job-name=kvgate-nodes
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=200G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@90
#
# Runs a gateway on each node, and a front gateway that routes to all of them:
#
#   sbatch multi-node.sbatch Qwen/Qwen3-8B --max-model-len 16384
#
# Submit it from a folder that the nodes share. kvgate-JOB.json, which only you can read, then holds
# the `url`, and the `inference_key` to give to clients.
set -euo pipefail

# The nodes get a key of their own, which only the front gateway knows.
nodes_key=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
export KVGATE_HOST=${LISTEN:-0.0.0.0} KVGATE_PORT=0 KVGATE_DRAIN_TIMEOUT=60
addresses=$(mktemp -d "$PWD/kvgate-$SLURM_JOB_ID.XXXX")

# The front gateway counts the usage, so the nodes' counts go to folders that are thrown away.
# In Slurm 22.05 and later, srun may not inherit --cpus-per-task from the job.
# shellcheck disable=SC2016  # Each task expands these variables itself.
KVGATE_API_KEY=$nodes_key srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c \
  'exec kvgate serve "$@" --connection-file "$0/$SLURM_NODEID.json" --data-dir "$0/$SLURM_NODEID"' \
  "$addresses" "$@" &
nodes=$!
trap 'kill "$nodes" 2>/dev/null; wait; rm -rf "$addresses"' EXIT
set +e

urls=()
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
  until url=$(sed -n 's/^ *"url": "\(.*\)",$/\1/p' "$addresses/$node.json" 2>/dev/null) &&
    curl --silent --fail --noproxy '*' --max-time 5 "$url/health" >/dev/null; do
    if ! kill -0 "$nodes" 2>/dev/null; then
      echo "A node's gateway failed to start; its cause is above." >&2
      exit 1
    fi
    sleep 1
  done
  urls+=("$url")
done

KVGATE_BACKEND_API_KEY=$nodes_key kvgate serve --static-backends "${urls[@]}" \
  --exit-after-idle "${IDLE_SECONDS:-1800}" --connection-file "kvgate-$SLURM_JOB_ID.json" &
front=$!
# At the time limit, the front gateway drains first, while the nodes are still serving.
trap 'kill -USR1 "$front"; wait "$front"; exit' USR1 TERM
wait "$front"
