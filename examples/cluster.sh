#!/usr/bin/env bash
# Two ranks as one trainer, on the network that TDML_RPC_URL names (`tdml-node up` starts one).
#
#   examples/cluster.sh --parallelism tensor
#
# With fewer cards than ranks, they compute on the CPU.
# For several hosts, run this on each with torchrun's --nnodes and --rdzv-endpoint in place of
# --standalone. Only rank 0 needs the keystore, the chain and the other nodes.
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 3 \
  --no-python tdml-node trainer "$@"
