"""Draws segue against the best peer on each row: python chart.py RESULTS.json > chart.svg"""

import json
import math
import sys
from pathlib import Path

from report import ROWS, compute_median

BASELINE_X, PIXELS_PER_DOUBLING, ROW_HEIGHT = 400, 100, 22  # pixels


def compute_ratios(results: dict) -> list[tuple[str, float]]:
    peers = [name for name in results["versions"] if not name.startswith("segue")]
    rows = []
    for scenario, key, label in ROWS:
        runs = [run for run in results["runs"] if run["scenario"] == scenario]
        segue_median, *peer_medians = (
            compute_median([r for r in runs if r["agent"] == a], key) for a in ("segue", *peers)
        )
        numbers = [value for value in peer_medians if not isinstance(value, str)]
        if numbers and not isinstance(segue_median, str) and scenario != "retry":
            rows.append((f"{scenario}: {label.rpartition(',')[0]}", min(numbers) / segue_median))
    return rows


def render_row(top: int, label: str, ratio: float) -> str:
    end = BASELINE_X + math.log2(ratio) * PIXELS_PER_DOUBLING
    color, caption = ("#2a7f62", f"{ratio:.1f}x") if ratio >= 1 else ("#b5483a", f"{ratio:.2f}x")
    return (
        f'<text x="10" y="{top + 13}">{label}</text>'
        f'<rect x="{min(end, BASELINE_X):.0f}" y="{top}" width="{abs(end - BASELINE_X):.0f}" '
        f' height="16" fill="{color}"/>'
        f'<text x="{max(end, BASELINE_X) + 6:.0f}" y="{top + 13}">{caption}</text>'
    )


def main() -> None:
    rows = compute_ratios(json.loads(Path(sys.argv[1]).read_text()))
    height = 44 + len(rows) * ROW_HEIGHT
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}"')
    print('font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="white"/>')
    title = "The best peer's figure over segue's: right of the line, segue wins (log scale)"
    print(f'<text x="10" y="20" font-weight="bold">{title}</text>')
    for number, (label, ratio) in enumerate(rows):
        print(render_row(36 + number * ROW_HEIGHT, label, ratio))
    print(f'<path d="M{BASELINE_X} 30V{height - 6}" stroke="black"/></svg>')


if __name__ == "__main__":
    main()
