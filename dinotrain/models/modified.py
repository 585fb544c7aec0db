"""What plug-ins add to a network: the changes of a `Model`, and the head of a `Loss`."""

import torch
from torch import Tensor, nn

from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.models.adapters import Adapt
from dinotrain.models.backbone import Backbone, named_weights
from dinotrain.models.network import Network, build_backbone
from dinotrain.plugins.base import Loss, Model
from dinotrain.plugins.selection import active, in_plugin, instance
from dinotrain.utils.seeds import seeded

HEAD_PREFIX = "ext_"  # A `Loss` plug-in's head is the network's attribute of this prefix plus the loss's name.


def build_student(config: Config, *, with_heads: bool = True) -> Network:
    """Build the network with its weights on the meta device. What plug-ins add is on the CPU, and initialised."""
    with torch.device("meta"):
        network = Network(config.model, config.heads if with_heads else None)
    _modify(network.backbone, config)
    if with_heads:
        _add_loss_heads(network, config)
    return network


def added_weights(network: Network) -> dict[str, Tensor]:
    """Copy the initial values of what plug-ins have added to a network that `build_student` has just returned."""
    return {name: weight.detach().clone() for name, weight in named_weights(network).items() if not weight.is_meta}


def plain_weights(backbone: Backbone) -> dict[str, Tensor]:
    """Return the weights that the unmodified architecture has too, under the names that they have there."""
    weights = named_weights(backbone)
    if backbone.plain_names is None:
        return weights
    return {plain_name: weights[name] for name, plain_name in backbone.plain_names.items()}


@torch.no_grad()
def exported_weights(config: Config, weights: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Turn a modified backbone's unsharded `weights` into those of the plain architecture.

    Without `weights` this is a dry run on the meta device, which checks that the plug-ins can undo their changes.
    """
    with torch.device("meta"):
        backbone = build_backbone(config.model)
    plain_shapes = _names_and_shapes(backbone)
    _modify(backbone, config)
    backbone.to_empty(device="meta" if weights is None else "cpu").eval()
    if weights:
        for name, weight in named_weights(backbone).items():
            weight.copy_(weights[name])

    plugins = active(config, Model)
    for plugin in reversed(plugins):
        with in_plugin(plugin):
            instance(plugin, config.ext[plugin.name]).export(backbone)
    Adapt(config.adapt).export(backbone)

    differences = _names_and_shapes(backbone) ^ plain_shapes
    if differences:
        plugin_names = " and ".join(plugin.name for plugin in plugins)
        weight_name, _ = min(differences)
        raise UserError(
            f"after {plugin_names}, the backbone differs from the plain architecture in {weight_name}, "
            "so it could not be saved for use. Define export(self, backbone) to undo the change"
        )
    return {name: weight.detach() for name, weight in named_weights(backbone).items()}


def make_real(module: nn.Module, plugin: str, original_weights: list[Tensor]) -> None:
    """Check the layers that a plug-in has added to `module`, and initialise those that are on the meta device.

    A new layer lands on the meta device when the plug-in gives it the device of an existing one.
    """
    original_ids = {id(weight) for weight in original_weights}
    for name, layer in module.named_modules():
        tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        added = [tensor for tensor in tensors if id(tensor) not in original_ids]
        addition = f"the plug-in {plugin!r} adds {name or 'the head'} ({type(layer).__name__})"
        _check_added_tensors(added, layer, addition)
        if "Dropout" in type(layer).__name__ and getattr(layer, "p", 0.0) > 0:
            raise UserError(
                f"{addition}, which draws from the global generator, so no resume would be exact; "
                "leave it out, or draw its mask in the loss from `generator`"
            )
        if any(tensor.is_meta for tensor in added):
            if len(added) < len(tensors) or not hasattr(layer, "reset_parameters"):
                raise UserError(f"{addition} on the meta device, without values; make it on the CPU")
            layer.to_empty(device="cpu", recurse=False).reset_parameters()


def _check_added_tensors(added: list[Tensor], layer: nn.Module, addition: str) -> None:
    """Refuse what cannot be sharded or saved. `addition` begins the message."""
    if any(map(nn.parameter.is_lazy, added)):
        raise UserError(f"{addition}, which is lazy; give it its sizes")
    for tensor in added:
        if isinstance(tensor, nn.Parameter) and (tensor.ndim == 0 or tensor.dtype != torch.float32):
            raise UserError(f"{addition}; its parameters must be float32, with at least one axis")
    if added and getattr(layer, "track_running_stats", False):
        raise UserError(f"{addition}, whose running statistics would differ by rank; give it track_running_stats=False")
    if any(tensor.dtype != torch.float32 for tensor in added):
        raise UserError(f"{addition}; its buffers must be float32, as checkpoints are")


def _modify(backbone: Backbone, config: Config) -> None:
    """Apply the `adapt.*` settings, and then each `Model` plug-in."""
    original_weights = named_weights(backbone)
    if config.adapt.freezes:
        with seeded(config.seed, "adapt"):
            Adapt(config.adapt).modify(backbone)
    plugins = active(config, Model)
    for plugin in plugins:
        with seeded(config.seed, plugin.name), in_plugin(plugin):
            instance(plugin, config.ext[plugin.name]).modify(backbone)
            make_real(backbone, plugin.name, list(original_weights.values()))

    if plugins or config.adapt.lora_rank:
        original_names = {id(weight): name for name, weight in original_weights.items()}
        backbone.plain_names = {}
        for name, weight in named_weights(backbone).items():
            if id(weight) in original_names:
                backbone.plain_names[name] = original_names[id(weight)]


def _add_loss_heads(network: Network, config: Config) -> None:
    for plugin in active(config, Loss):
        with seeded(config.seed, plugin.name), in_plugin(plugin):
            head = instance(plugin, config.ext[plugin.name]).build_head(config.model.dim)
            if head is not None:
                network.add_module(HEAD_PREFIX + plugin.name, head)
                make_real(head, plugin.name, [])


def _names_and_shapes(backbone: Backbone) -> set[tuple[str, torch.Size]]:
    return {(name, weight.shape) for name, weight in named_weights(backbone).items()}
