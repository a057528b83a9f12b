# Distributed data parallel training in several processes.
defaults:
  - single
  - _self_

# The counts come from torchrun or SLURM. Without a launcher, every GPU of this machine is used.
devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,${oc.env:SLURM_NTASKS_PER_NODE,auto}}}
num_nodes: ${oc.decode:${oc.env:GROUP_WORLD_SIZE,${oc.env:SLURM_NNODES,1}}}
strategy: ddp
