#!/bin/bash
# Runs a resumable program to its end, over as many time limits as that takes:
#
#     sbatch --gres=gpu:1 examples/requeue.sbatch python examples/cartpole.py
#
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun trimtab run -- "$@"
status=$?

# The program has saved, and then died of the warning.
if ((status == 128 + $(kill -l USR1))); then
    # In an array, the plain id of one task would requeue them all.
    job=$SLURM_JOB_ID
    [[ $job != "$SLURM_ARRAY_JOB_ID" ]] || job+=_$SLURM_ARRAY_TASK_ID
    scontrol requeue "$job"
fi
exit $status
