"""A head names its backbone by a checksum, and by the places where that was when the head was trained."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dinotrain.config.fields import from_dict
from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.hub import is_hub_id
from dinotrain.runs.folder import enclosing_run
from dinotrain.runs.remote import located, with_urls
from dinotrain.utils.storage import is_url
from dinotrain.utils.url_secrets import without_secrets
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.stored_backbone import StoredBackbone


@dataclass(frozen=True)
class BackboneReference:
    model: str  # an absolute path, a URL or a hub id
    relative_path: str | None  # from the head's folder, which finds a backbone that has moved together with it
    network: str
    step: int
    checksum: str
    architecture: dict[str, Any]

    @classmethod
    def of(cls, stored: StoredBackbone, model: str, network: str, head_folder: Path) -> "BackboneReference":
        """`stored` is what `model` and `network` have opened. This reads all its weights."""
        relative_path = None
        if is_url(model):
            model = without_secrets(model)
        elif Path(model).expanduser().exists() or not is_hub_id(model):
            path = Path(model).expanduser().absolute()
            model = str(path)
            relative_path = os.path.relpath(path.resolve(), head_folder.resolve())
        return cls(model, relative_path, network, stored.step, stored.checksum, asdict(stored.spec))

    def find(self, head_folder: Path, given: str | None) -> tuple[str, str]:
        """Returns the `model` and `network` that open these weights today. `given` is the setting `backbone`."""
        is_changed = False
        cause = None
        for model in self._places(head_folder, given):
            for network in dict.fromkeys([self.network, "teacher"]):  # An export holds only one network.
                try:
                    if self._matches(self.open(model, network)):
                        return model, network
                    is_changed = True
                except UserError as error:
                    cause = cause or error
        if given and is_changed:
            raise UserError(f"backbone={given} has other weights than those that the head in {head_folder} learnt on")
        if given:
            raise UserError(f"backbone={given} cannot be opened: {cause}")
        problem = "has changed since the head learnt on it" if is_changed else f"is missing ({cause})"
        raise UserError(
            f"the backbone {self.model} of the head in {head_folder} {problem}; "
            "give a copy of it as backbone=PATH, or evaluate again"
        )

    def open(self, model: str, network: str) -> StoredBackbone:
        spec = self._spec()
        return open_backbone(model, network, spec.heads if spec.has_attention else None)

    def _spec(self) -> BackboneSpec:
        return from_dict(BackboneSpec, self.architecture)

    def _matches(self, stored: StoredBackbone) -> bool:
        return not stored.misfits(self._spec()) and stored.checksum == self.checksum

    def _places(self, head_folder: Path, given: str | None) -> Iterator[str]:
        models = [given or self.model]
        if self.relative_path and not given:
            moved = (head_folder.resolve() / self.relative_path).resolve()
            if moved.exists() and moved != Path(self.model).resolve():
                models.insert(0, str(moved))
        for model in models:
            yield model
            # A run that has trained on may still hold that step.
            if run := enclosing_run(located(model)):
                snapshot = run.snapshot_path(self.step)
                steps = [snapshot, run.best_so_far / snapshot.name, run.checkpoint_path(self.step)]
                yield from (with_urls(str(path)) for path in steps if path.exists())
