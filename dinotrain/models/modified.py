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

HEAD_PREFIX = "ext_"  # with a loss's name, the attribute of the network that holds its head


def build_student(config: Config, attention: str = "sdpa", packed: bool = True, with_heads: bool = True) -> Network:
    """Its own weights are on the meta device. What plug-ins have added is on the CPU, with its first values."""
    with torch.device("meta"):
        network = Network(config.model, config.heads if with_heads else None, attention, packed)
    _modify(network.backbone, config)
    for plugin in active(config, Loss) if with_heads else ():
        with seeded(config.seed, plugin.name), in_plugin(plugin):
            head = instance(plugin, config.ext[plugin.name]).build_head(config.model.dim)
            if head is not None:
                network.add_module(HEAD_PREFIX + plugin.name, head)
                make_real(head, plugin.name, [])
    return network


def added_weights(network: Network) -> dict[str, Tensor]:
    """Of one that `build_student` has just made."""
    return {name: weight.detach().clone() for name, weight in named_weights(network).items() if not weight.is_meta}


def plain_weights(backbone: Backbone) -> dict[str, Tensor]:
    """Those of the plain architecture, by the names that they have there."""
    weights, names = named_weights(backbone), backbone.plain_names
    return weights if names is None else {plain: weights[name] for name, plain in names.items()}


@torch.no_grad()
def exported_weights(config: Config, weights: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """From a changed backbone's whole `weights` to those of the plain architecture. Without them, a trial of that."""
    with torch.device("meta"):
        backbone = build_backbone(config.model)
    wanted = {name: weight.shape for name, weight in named_weights(backbone).items()}
    _modify(backbone, config)
    backbone.to_empty(device="meta" if weights is None else "cpu").eval()
    for name, weight in named_weights(backbone).items() if weights else ():
        weight.copy_(weights[name])  # type: ignore[index]
    for plugin in reversed(plugins := active(config, Model)):
        with in_plugin(plugin):
            instance(plugin, config.ext[plugin.name]).export(backbone)
    Adapt(config.adapt).export(backbone)
    found = named_weights(backbone)
    if odd := sorted({(name, weight.shape) for name, weight in found.items()} ^ set(wanted.items())):
        raise UserError(
            f"after {' and '.join(one.name for one in plugins)}, the backbone differs from the plain architecture in "
            f"{odd[0][0]}, so it could not be saved for use. Define export(self, backbone) to undo the change"
        )
    return {name: weight.detach() for name, weight in found.items()}


def _modify(backbone: Backbone, config: Config) -> None:
    plain = named_weights(backbone)
    if config.adapt.freezes:
        with seeded(config.seed, "adapt"):
            Adapt(config.adapt).modify(backbone)
    for plugin in (plugins := active(config, Model)):
        with seeded(config.seed, plugin.name), in_plugin(plugin):
            instance(plugin, config.ext[plugin.name]).modify(backbone)
            make_real(backbone, plugin.name, list(plain.values()))
    if plugins or config.adapt.lora_rank:
        known = {id(weight): name for name, weight in plain.items()}
        backbone.plain_names = {
            name: known[id(one)] for name, one in named_weights(backbone).items() if id(one) in known
        }


def make_real(module: nn.Module, plugin: str, ours: list[Tensor]) -> None:
    """A new layer that took the meta device from its neighbour is initialised by its own rule."""
    known = set(map(id, ours))
    for name, layer in module.named_modules():
        own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        new, what = [one for one in own if id(one) not in known], f"{name or 'the head'} ({type(layer).__name__})"
        if any(map(nn.parameter.is_lazy, new)):
            raise UserError(f"the plug-in {plugin!r} adds {what}, which is lazy; give it its sizes")
        if any(isinstance(one, nn.Parameter) and (one.ndim == 0 or one.dtype != torch.float32) for one in new):
            raise UserError(
                f"the plug-in {plugin!r} adds {what}; its parameters must be float32, with at least one axis"
            )
        if new and getattr(layer, "track_running_stats", False):
            raise UserError(
                f"the plug-in {plugin!r} adds {what}, whose running statistics would differ by rank; "
                "give it track_running_stats=False"
            )
        if any(one.dtype != torch.float32 for one in new):
            raise UserError(f"the plug-in {plugin!r} adds {what}; its buffers must be float32, as checkpoints are")
        if "Dropout" in type(layer).__name__ and getattr(layer, "p", 0.0) > 0:
            raise UserError(
                f"the plug-in {plugin!r} adds {what}, which draws from the global generator, so no resume would be "
                "exact; leave it out, or draw its mask in the loss from `generator`"
            )
        if any(one.is_meta for one in new):
            if len(new) < len(own) or not hasattr(layer, "reset_parameters"):
                raise UserError(
                    f"the plug-in {plugin!r} adds {what} on the meta device, without values; make it on the CPU"
                )
            layer.to_empty(device="cpu", recurse=False).reset_parameters()
