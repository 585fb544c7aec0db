# Nodes like those of `h100`, with each rank in an Enroot container through Pyxis: give cluster.container=IMAGE.sqsh.
defaults: [h100, _self_]
container_runtime: pyxis
