#!/usr/bin/env bash
# Trains on several machines without SLURM. Run this script on each machine, with the same arguments:
#   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 deploy/node.sh recipe=dinov3_vitl16 data.path=... run.dir=s3://bucket/run
# When one rank fails, the ranks on the other machines fail too. The script then restarts them, and the run resumes.
set -u
: "${NODES:?give the number of machines}" "${NODE_RANK:?give its number, from 0}" "${MASTER_ADDR:?give machine 0}"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600} # seconds to save and upload

stopping= job= status=1
trap 'stopping=1; kill -TERM $job 2>/dev/null' TERM INT
for _ in $(seq 0 "${RESTARTS:-5}"); do
    "${PYTHON:-python3}" -m dinotrain.launch.torchrun --nnodes="$NODES" --node-rank="$NODE_RANK" \
        --nproc-per-node="${GPUS:-gpu}" --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" \
        -m dinotrain train "$@" &
    job=$!
    while wait $job; status=$?; kill -0 $job 2>/dev/null; do :; done # a signal interrupts `wait`, so wait again
    if [ $status = 0 ] || [ -n "$stopping" ]; then break; fi
    sleep "${PAUSE_S:-10}"
    if [ -n "$stopping" ]; then break; fi
    export DINOTRAIN_IS_RESTART=1 # a restart must not evict a newer job that has taken over the run
done
exit $status
