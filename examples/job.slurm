#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4
#SBATCH --cpus-per-task=4 --mem=32G --time=12:00:00
#SBATCH --signal=USR1@300 --requeue --open-mode=append

srun --kill-on-bad-exit lightning-rl fit --run_folder runs/atari \
    --config dqn/atari --config trainer/ddp "$@"
