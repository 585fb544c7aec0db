# Like `h100`, but Pyxis runs each rank in an Enroot container. Name the image with cluster.container=IMAGE.sqsh.
defaults: [h100, _self_]
container_runtime: pyxis
