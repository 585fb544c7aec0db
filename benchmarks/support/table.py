"""Rows of figures as a Markdown table."""

from typing import Any, NamedTuple


class Column(NamedTuple):
    title: str
    template: str

    def cell(self, value: Any) -> str:
        return "" if value is None else self.template.format(value)


# By the figure's key in the results.
COLUMNS = {
    "images_per_s": Column("images/s", "{:.4g}"),
    "efficiency": Column("of the first row", "{:.0%}"),
    "patch_tokens_per_s": Column("tokens/s", "{:,.0f}"),
    "model_tflop_per_s": Column("TFLOP/s", "{:.3g}"),
    "share_of_product_rate": Column("of product rate", "{:.0%}"),
    "share_of_peak": Column("MFU", "{:.0%}"),
    "step_s": Column("s/step", "{:.3g}"),
    "step_s_range": Column("range", "{0[0]:.3g} to {0[1]:.3g}"),
    "stand_in_s": Column("s in fake collectives", "{:.3g}"),
    "launches": Column("launches", "{:,}"),
    "gb_outside_products": Column("GB outside products", "{:.2f}"),
    "tflop": Column("TFLOP", "{:.2f}"),
    "modelled_ms": Column("modelled ms", "{:.2f}"),
    "peak_memory_mib": Column("peak MiB", "{:,.0f}"),
    "planned_memory_mib": Column("planned", "{:,.0f}"),
    "sent_mib": Column("MiB sent", "{:,.0f}"),
    "planned_sent_mib": Column("planned", "{:,.0f}"),
    "checkpoint_mib": Column("checkpoint MiB", "{:,.0f}"),
    "stall_s": Column("stall s", "{:.3g}"),
    "stall_s_range": Column("range", "{0[0]:.3g} to {0[1]:.3g}"),
    "share_of_blocking": Column("of blocking", "{:.0%}"),
    "written_s": Column("s until written", "{:.3g}"),
    "ms_per_image": Column("ms/image", "{:.2f}"),
    "ms_per_image_range": Column("range", "{0[0]:.2f} to {0[1]:.2f}"),
    "times_decoding": Column("times decoding", "{:.1f}"),
    "opens_per_image": Column("opens/image", "{:.2f}"),
    "requests_per_image": Column("reads/image", "{:.2f}"),
    "seconds": Column("s", "{:.3g}"),
    "index_mib": Column("index MiB", "{:,.1f}"),
    "rss_mib": Column("resident MiB", "{:,.0f}"),
    "private_mib": Column("private MiB", "{:,.1f}"),
    "recall": Column("recall", "{:.1%}"),
}


def format_table(rows: dict[str, dict[str, Any]]) -> str:
    """A table of the measured rows, followed by each row's phases, notices and error."""
    measured = {label: row for label, row in rows.items() if "error" not in row}
    lines = _table_lines(measured) if measured else []
    for label, row in rows.items():
        if "phase_s" in row:
            phases = ", ".join(f"{name} {seconds:.3g}" for name, seconds in row["phase_s"].items())
            lines.append(f"{label}, s by phase: {phases}")
        lines += [f"{label}: {note}" for note in (*row.get("notices", ()), row.get("error")) if note]
    return "\n".join(lines)


def _table_lines(rows: dict[str, dict[str, Any]]) -> list[str]:
    keys = [key for key in COLUMNS if any(row.get(key) is not None for row in rows.values())]
    cells = [["", *(COLUMNS[key].title for key in keys)]]
    for label, row in rows.items():
        cells.append([label, *(COLUMNS[key].cell(row.get(key)) for key in keys)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]
