"""The benchmark's rows, and their place in the docs."""

from pathlib import Path

from benchmarks.timing import figure

HEADER = "| Work | recx | Peer | Ratio | Target |\n|---|---|---|---|---|"
PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
START, END = "<!-- benchmark -->\n", "<!-- /benchmark -->"


def row(work: str, mine: str, peer: str, ratio: str, target: str = "", met: bool | None = None) -> str:
    verdict = "" if not target or met is None else ": met" if met else ": **missed**"
    return f"| {work} | {mine} | {peer} | {ratio} | {target}{verdict} |"


def compared(work: str, mine: float, peer: str, theirs: float | None, target: int | None, unit: str = "s") -> str:
    """Of two times or, with another unit, two rates."""
    goal = f"{target}x" if target else ""
    if theirs is None:
        return row(work, f"{figure(mine)} {unit}", f"{peer}: not run", "", goal)
    ratio = theirs / mine if unit == "s" else mine / theirs
    cells = f"{figure(mine)} {unit}", f"{peer}: {figure(theirs)} {unit}", f"{figure(ratio)}x as fast"
    return row(work, *cells, goal, ratio >= (target or 0))


def share(work: str, mine: float, peer: str, theirs: float, most: float, also: bool = True) -> str:
    """Of two times, where the target is at most some multiple of the peer's. `also` is any further condition."""
    cells = f"{figure(mine)} s", f"{peer}: {figure(theirs)} s", f"{mine / theirs:.2f}x the time"
    return row(work, *cells, f"at most {most:g}x", also and mine <= most * theirs)


def has_markers() -> bool:
    return END in PAGE.read_text(encoding="utf-8").partition(START)[2]


def write(text: str) -> None:
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(START)
    PAGE.write_text(f"{before}{START}{text}\n{rest[rest.index(END) :]}", encoding="utf-8")
