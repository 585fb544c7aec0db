"""The results as a Markdown table."""

from typing import Any

_HEADER = ("Case", "Beside", "Size", "Clock s", "Ratio", "CPU s", "Ratio", "Peak MiB")


def format_table(cases: dict[str, dict[str, Any]]) -> str:
    """A pair of figures is ours, then the plain program's."""
    lines = [_line(*_HEADER), "|---" * len(_HEADER) + "|"]
    for name, case in cases.items():
        labels = name, case["peer"]
        for row in case.get("rows", ()):
            ours = row["ours"]
            plain = row["plain"]
            size = f"{row['size']:,} {case['unit']}"
            clock = _compared(ours["seconds"], plain["seconds"])
            cpu = _compared(ours["cpu_seconds"], plain["cpu_seconds"])
            lines.append(_line(*labels, size, *clock, *cpu, f"{ours['peak_mib']:,.0f} / {plain['peak_mib']:,.0f}"))
            labels = "", ""
    lines += [f"\n{name} failed: {case['error']}" for name, case in cases.items() if "error" in case]
    return "\n".join(lines)


def _compared(ours: float, plain: float) -> tuple[str, str]:
    return f"{ours:.3g} / {plain:.3g}", f"{ours / plain:.1f}" if plain else ""


def _line(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"
