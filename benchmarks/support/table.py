"""Rows of figures as a Markdown table."""

from typing import Any

COLUMNS = {
    "images_per_s": ("images/s", "{:.4g}"),
    "efficiency": ("of the first row", "{:.0%}"),
    "patch_tokens_per_s": ("tokens/s", "{:,.0f}"),
    "model_tflop_per_s": ("TFLOP/s", "{:.3g}"),
    "share_of_product_rate": ("of product rate", "{:.0%}"),
    "share_of_peak": ("of peak", "{:.0%}"),
    "step_s": ("s/step", "{:.3g}"),
    "step_s_range": ("range", "{0[0]:.3g} to {0[1]:.3g}"),
    "stand_in_s": ("s in stand-in collectives", "{:.3g}"),
    "launches": ("launches", "{:,}"),
    "gb_outside_products": ("GB outside products", "{:.2f}"),
    "tflop": ("TFLOP", "{:.2f}"),
    "modelled_ms": ("modelled ms", "{:.2f}"),
    "peak_memory_mib": ("peak MiB", "{:,.0f}"),
    "planned_memory_mib": ("planned", "{:,.0f}"),
    "sent_mib": ("MiB sent", "{:,.0f}"),
    "planned_sent_mib": ("planned", "{:,.0f}"),
    "checkpoint_mib": ("checkpoint MiB", "{:,.0f}"),
    "stall_s": ("stall s", "{:.3g}"),
    "stall_s_range": ("range", "{0[0]:.3g} to {0[1]:.3g}"),
    "share_of_blocking": ("of blocking", "{:.0%}"),
    "written_s": ("s until written", "{:.3g}"),
    "ms_per_image": ("ms/image", "{:.2f}"),
    "ms_per_image_range": ("range", "{0[0]:.2f} to {0[1]:.2f}"),
    "times_decoding": ("times decoding", "{:.1f}"),
    "opens_per_image": ("opens/image", "{:.2f}"),
    "requests_per_image": ("reads/image", "{:.2f}"),
    "seconds": ("s", "{:.3g}"),
    "index_mib": ("index MiB", "{:,.1f}"),
    "rss_mib": ("resident MiB", "{:,.0f}"),
    "private_mib": ("private MiB", "{:,.1f}"),
    "recall": ("recall", "{:.1%}"),
}


def format_table(rows: dict[str, dict[str, Any]]) -> str:
    sound = {label: row for label, row in rows.items() if "error" not in row}
    keys = [key for key in COLUMNS if any(row.get(key) is not None for row in sound.values())]
    cells = [["", *(COLUMNS[key][0] for key in keys)]]
    for label, row in sound.items():
        cells.append([label, *("" if row.get(key) is None else COLUMNS[key][1].format(row[key]) for key in keys)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells] if sound else []
    for label, row in rows.items():
        if "phase_s" in row:
            lines.append(
                f"{label}, s by phase: " + ", ".join(f"{name} {time:.3g}" for name, time in row["phase_s"].items())
            )
        lines += [f"{label}: {note}" for note in (*row.get("notices", ()), row.get("error")) if note]
    return "\n".join(lines)
