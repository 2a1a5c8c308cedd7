#!/usr/bin/env bash
# Usage: sbatch [options of sbatch] tools/slurm_train.sh CONFIG [arguments of mmoptim train]
#
# Five minutes before the time limit, the run saves and the job goes back into the queue. Every
# start runs the same command. Options on sbatch's command line replace the ones below.
#
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=5
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

if [ $# -lt 1 ] || [ -z "${SLURM_JOB_ID:-}" ]; then
  echo "Usage: sbatch tools/slurm_train.sh CONFIG [arguments of mmoptim train]" >&2
  exit 2
fi
for argument in "$@"; do
  if [ "${argument%%=*}" = --resume ]; then
    echo "This script passes --resume itself. To start from a checkpoint, use --branch-from." >&2
    exit 2
  fi
done

# Jobs that share a node need different ports. These lie below the ones that Linux hands out.
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
# In some versions of Slurm, such as 22.05, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"

# `B:` above sends the warning to this shell alone, so that it can tell a time limit from a crash.
# With --signal, scancel signals the ranks and leaves the job running.
should_requeue=false
trap 'should_requeue=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# This shell gets SIGTERM when the job is cancelled, and a requeue would bring the job back.
trap 'should_requeue=false' TERM

# Bash runs no trap until a foreground command has ended, so srun runs in the background.
srun --kill-on-bad-exit=1 "${PYTHON:-python}" -m mmoptim_ext train "$@" --launcher slurm --resume &
step=$!
while kill -0 "$step" 2>/dev/null; do
  wait "$step"  # a trapped signal ends the wait early
done
wait "$step"
status=$?

# --requeue only permits a requeue: Slurm makes none at the time limit, or for an exit status.
if $should_requeue && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
