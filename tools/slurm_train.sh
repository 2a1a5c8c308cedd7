#!/usr/bin/env bash
# Usage: sbatch [options of sbatch] tools/slurm_train.sh CONFIG [arguments of mmoptim train]
#
# Ten minutes before the time limit, or when the job is preempted, the run saves and the job goes
# back into the queue. Every start runs the same command. Options on sbatch's command line replace
# the ones below: --signal=B:USR1@1800 gives a very large model half an hour to save.
#
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=5
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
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

# One task of an array has the id of the whole array, and commands would take it to mean all tasks.
job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_JOB_ID:-}" ]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# `B:` above sends the warning to this shell alone, so that it can tell a time limit from a crash.
# With --signal, scancel signals the ranks and leaves the job running.
is_out_of_time=false is_cancelled=false
trap 'is_out_of_time=true; scancel --signal=TERM "$job"' USR1
# This shell gets SIGTERM when Slurm ends the job, and a requeue would bring a cancelled one back.
trap 'is_cancelled=true' TERM

output=$(mktemp)
trap 'rm -f "$output"' EXIT
# Bash runs no trap until a foreground command has ended, so srun runs in the background.
(
  set -o pipefail
  trap : TERM
  srun --kill-on-bad-exit=1 "${PYTHON:-python}" -m mmoptim_ext train "$@" --launcher slurm --resume |
    (trap '' TERM; exec tee "$output")  # the ranks still log after the job's SIGTERM
) &
step=$!
while kill -0 "$step" 2>/dev/null; do
  wait "$step"  # a trapped signal ends the wait early
done
wait "$step"
status=$?
if [ "$status" -eq 0 ] || $is_cancelled; then
  exit "$status"
fi

# --requeue only permits a requeue. Slurm makes none at the time limit, and before 24.05 none for a
# preempted job that exits within its grace time. The status does not tell a save from a crash.
if squeue --noheader --jobs="$job" --Format=PreemptTime | grep -q '[0-9]'; then
  scontrol requeue "$job"
elif $is_out_of_time && grep -q 'Stopped by SIGTERM .* is the latest checkpoint' "$output"; then
  scontrol requeue "$job"
elif $is_out_of_time; then
  echo "Not requeued, as the run did not save before the time limit. Raise --time." >&2
fi
exit "$status"
