"""Formats a confusion matrix as a table whose cells are shaded by their share of the row."""

from collections import Counter
from collections.abc import Sequence

from dinotrain.report.page import Html, table, tag

_MAX_CLASSES = 20
_RIGHT_COLOUR = "42,157,92"
_WRONG_COLOUR = "192,57,43"


def confusion_table(names: Sequence[str], cells: Sequence[Sequence[int]], counts_pixels: bool) -> list[Html]:
    """Each of `cells` is a true class, a predicted class and a count. Pixels are shown in percent of their row."""
    counts = {(truth, predicted): count for truth, predicted, count in cells}
    row_totals: Counter[int] = Counter()
    mistakes: Counter[int] = Counter()
    for (truth, predicted), count in counts.items():
        row_totals[truth] += count
        mistakes[truth] += count * (truth != predicted)
        mistakes[predicted] += count * (truth != predicted)
    shown = sorted(number for number, _ in mistakes.most_common(_MAX_CLASSES))

    def cell(truth: int, predicted: int) -> Html:
        count = counts.get((truth, predicted), 0)
        if not count:
            return Html("")
        share = count / row_totals[truth]
        colour = _RIGHT_COLOUR if truth == predicted else _WRONG_COLOUR
        text = f"{share:.1%}" if counts_pixels else f"{count:,}"
        return Html(f'<div style="background:rgba({colour},{0.1 + 0.6 * share:.2f});padding:0 6px">{text}</div>')

    rows = [[tag("b", names[truth]), *(cell(truth, predicted) for predicted in shown)] for truth in shown]
    note = "A row is a true class, and a column is a predicted class."
    if len(mistakes) > len(shown):
        note += f" These are the {len(shown)} of {len(mistakes):,} classes that take part in the most mistakes."
    return [tag("p", note), table(["", *(names[number] for number in shown)], rows)]


def label_table(names: Sequence[str], label_counts: Sequence[Sequence[int]]) -> Html:
    """A label counts as predicted if its probability is over 0.5."""
    header = ["label", "true positives", "false negatives", "false positives", "true negatives"]
    return table(header, [[name, *counts] for name, counts in zip(names, label_counts, strict=True)])
