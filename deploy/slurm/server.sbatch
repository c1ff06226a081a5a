#!/bin/bash
#SBATCH --job-name=kvgate
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@90
#
# Runs a server for Open WebUI or your own programs, until it has been idle for half an hour:
#
#   sbatch server.sbatch Qwen/Qwen3-8B --max-model-len 16384
#
# Submit it with your environment active and CUDA loaded. kvgate-JOB.json, which only you can read,
# then holds the `url`, and the `inference_key` to give to clients.
set -euo pipefail

# With exec, the signal that comes 90 s before the time limit reaches kvgate, which drains.
exec kvgate serve "$@" --host "${LISTEN:-0.0.0.0}" --port 0 --drain-timeout 60 \
  --exit-after-idle "${IDLE_SECONDS:-1800}" --connection-file "kvgate-$SLURM_JOB_ID.json"
