# Nodes like those of `h100`, with each rank in an Apptainer container: give cluster.container=IMAGE.sif.
defaults: [h100, _self_]
container_runtime: apptainer
