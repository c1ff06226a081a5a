#!/bin/bash
#SBATCH --job-name=kvgate-run
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@90
#
# Runs your program against a server that lives only as long as it does:
#
#   sbatch batch.sbatch Qwen/Qwen3-8B --max-model-len 16384 -- python client.py
#
# The program finds OPENAI_BASE_URL and OPENAI_API_KEY set, and its status is the job's.
set -euo pipefail

exec kvgate run --drain-timeout=60 "$@"
