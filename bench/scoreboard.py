"""Keeps each benchmark's latest result as JSON, and writes the tables and the plot of the docs."""

import collections
import json
import statistics
from pathlib import Path

from bench.summaries import Summary, find_summary
from pycsx.evaluation.benchmarks.workloads import describe_hardware

ROOT = Path(__file__).resolve().parent.parent
BOARDS = {"cpu": ROOT / "bench/scoreboard.json", "gpu": ROOT / "bench/scoreboard-gpu.json"}
GOAL = 2
MIN_LIMIT_FRACTION = 0.7


def compute_ratio(row):
    return min(row["peers"].values()) / row["pycsx"]


def is_at_hardware_limit(row):
    """Whether a row misses the goal while it runs near the peak arithmetic or memory rate."""
    return (
        compute_ratio(row) < GOAL and bool(row["limit"]) and row["limit"][1] >= MIN_LIMIT_FRACTION
    )


def update_board(kind, new):
    """Store the row `new`, in order of ratio.

    It replaces its previous version, all rows from other hardware, and the sizes that its job drew
    from another seed.
    """
    path, hardware = BOARDS[kind], describe_hardware("cuda" if kind == "gpu" else "cpu")
    board = json.loads(path.read_text()) if path.exists() else {}

    def is_replaced(row):
        is_same_job = (row["job"], row["threads"]) == (new["job"], new["threads"])
        is_redrawn = row["drawn"] and new["drawn"] and row["seed"] != new["seed"]
        return is_same_job and (row["case"] == new["case"] or is_redrawn)

    earlier = board["rows"] if board.get("hardware") == hardware else []
    rows = sorted([*(row for row in earlier if not is_replaced(row)), new], key=compute_ratio)
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"hardware": {json.dumps(hardware)}, "rows": [\n{lines}\n]}}\n')


def group_rows(kind):
    """Return the rows with the most threads by summary, the lowest geometric mean first."""
    rows, groups = json.loads(BOARDS[kind].read_text())["rows"], collections.defaultdict(list)
    for row in rows:
        if row["threads"] == max(other["threads"] for other in rows):
            groups[find_summary(row) if kind == "cpu" else Summary(row["job"], "")].append(row)
    return dict(sorted(groups.items(), key=lambda item: _compute_mean_ratio(item[1])))


def format_table(groups):
    lines = [
        f"| Job | Fastest peers | Mean ratio | Range | Cases at {GOAL}x | Others at a limit |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for summary, rows in groups.items():
        ratios = list(map(compute_ratio, rows))
        peers = sorted({min(row["peers"], key=row["peers"].get).split("/")[0] for row in rows})
        cells = (
            summary.title,
            ", ".join(peers),
            f"{_format_ratio(_compute_mean_ratio(rows))}x",
            f"{_format_ratio(min(ratios))}-{_format_ratio(max(ratios))}x" * (len(rows) > 1),
            f"{sum(ratio >= GOAL for ratio in ratios)} of {len(rows)}",
            str(sum(map(is_at_hardware_limit, rows)) or ""),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def render_pages():
    """Return the text of the README and the performance page, with current tables, by path."""
    manual, readme = ROOT / "docs/performance.md", ROOT / "README.md"
    pages = {path: path.read_text() for path in (manual, readme)}
    for kind in (kind for kind, path in BOARDS.items() if path.exists()):
        groups, hardware = group_rows(kind), json.loads(BOARDS[kind].read_text())["hardware"]
        body = f"Hardware: {hardware}.\n\n{format_table(groups)}"
        pages[manual] = _replace_section(pages[manual], kind, body)
    headlines = {key: rows for key, rows in reversed(group_rows("cpu").items()) if key.in_readme}
    pages[readme] = _replace_section(pages[readme], "cpu", format_table(headlines))
    return pages


def plot_ratios(groups, path):
    from matplotlib.figure import Figure

    axes = Figure((8, 1 + 0.25 * len(groups)), layout="constrained").subplots()
    for summary, rows in groups.items():
        labels = [summary.title.replace("`", "")] * len(rows)
        axes.plot(list(map(compute_ratio, rows)), labels, "o", color="C0", alpha=0.5, markersize=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(GOAL, color="gray", linewidth=0.8, linestyle="--")
    axes.set(xscale="log", xlabel="times as fast as the fastest peer; a dot for each case")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.figure.savefig(path, dpi=90)


def _compute_mean_ratio(rows):
    return statistics.geometric_mean(map(compute_ratio, rows))


def _format_ratio(ratio):
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 0.1 else 2}f}"


def _replace_section(page, name, body):
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    return f"{page[: page.index(start)]}{start}\n{body}\n{page[page.index(end) :]}"


if __name__ == "__main__":
    for page_path, text in render_pages().items():
        page_path.write_text(text)
    plot_ratios(group_rows("cpu"), ROOT / "docs/images/scoreboard.png")
