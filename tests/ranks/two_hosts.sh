#!/usr/bin/env bash
# Trains on two hosts with addresses and folders of their own, kills one, and runs the same command
# again. The hosts are network namespaces, so this needs root and iproute2.
set -euo pipefail
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=cable MASTER_ADDR=10.77.0.1 MASTER_PORT=29500
work=$(mktemp -d) && cd "$work"
trap 'for node in 0 1; do ip netns delete "host$node-$$"; done; rm -rf "$work"' EXIT

for node in 0 1; do ip netns add "host$node-$$" && mkdir "$node"; done
ip link add cable netns "host0-$$" type veth peer cable netns "host1-$$"
for node in 0 1; do
    ip -n "host$node-$$" address add "10.77.0.$((node + 1))/24" dev cable
    for link in lo cable; do ip -n "host$node-$$" link set "$link" up; done
done

start() {
    for node in 0 1; do
        NODE_RANK=$node env -C "$node" ip netns exec "host$node-$$" lightning-rl fit \
            --config dqn/cartpole --data.total_env_steps 6000 --checkpoints.every_n_updates 100 \
            --trainer.num_nodes 2 --trainer.enable_progress_bar false --run_folder "$1" &
        pids[node]=$!
    done
}
finish() { wait "${pids[0]}" && wait "${pids[1]}"; }

start unbroken
finish
start broken
until [ -e 0/broken/last.ckpt ]; do kill -0 "${pids[0]}" && sleep 0.1 || exit 1; done
kill -KILL "${pids[1]}"
if wait "${pids[0]}"; then echo "The run was over before the kill." && exit 1; fi
cp 0/broken/last.ckpt killed.ckpt
start broken
finish

python - <<'PYTHON'
import torch

killed, first, second = map(torch.load, ("killed.ckpt", "0/unbroken/last.ckpt", "0/broken/last.ckpt"))
torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
print(f"Resumed at update {killed['global_step']} of {first['global_step']}, to the same weights.")
PYTHON
