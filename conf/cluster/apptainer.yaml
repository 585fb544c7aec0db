# Like `h100`, but each rank runs in an Apptainer container. Name the image with cluster.container=IMAGE.sif.
defaults: [h100, _self_]
container_runtime: apptainer
