"""Settings of `dinotrain curate` that no stage will read."""

from dinotrain.config.fields import differing
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.errors import UserError

# Release 0.1 took its own idle keys in silence, so those only get a warning.
_REFUSED = "balance.hierarchies", "balance.sampling", "duplicates.network", "search.recall"


def check_idle(settings: CurateSettings) -> list[str]:
    """Refuses some, and returns warnings of the others."""
    messages = []
    for key in differing(settings, CurateSettings()):
        if reason := _why_idle(key, settings):
            messages.append(f"{key} has no effect {reason}")
            if key in _REFUSED:
                raise UserError(messages[-1])
    return messages


def _why_idle(key: str, settings: CurateSettings) -> str | None:
    (group, _, name), by = key.partition("."), settings.retrieval.by
    finds_copies = settings.duplicates.remove or settings.exclude
    if group == "duplicates" and name != "remove" and not finds_copies:
        return "with duplicates.remove=false and no exclude="
    if group == "search" and not finds_copies and not settings.seeds:
        return "with duplicates.remove=false and neither exclude= nor seeds="
    if (
        group == "balance"
        and not settings.size
        and not (name == "split_size" and settings.seeds and by != "neighbours")
    ):
        return "without size="
    if group == "retrieval" and not settings.seeds:
        return "without seeds="
    unread = {"neighbours": ("clusters", "per_cluster", "limit"), "clusters": ("neighbours",)}
    return f"with retrieval.by={by}" if group == "retrieval" and name in unread.get(by, ()) else None
