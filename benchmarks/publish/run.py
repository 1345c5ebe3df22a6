"""Writes docs/benchmarks.md, the README's measured part and its chart, from benchmarks/results/.

Usage: python benchmarks/publish/run.py. It needs jinja2 and matplotlib, and no GPU.
"""

import re
from pathlib import Path

import chart
import jinja2
import results

ROOT = Path(__file__).resolve().parents[2]
MEASURED = re.compile(r"(<!-- benchmarks/publish/templates/(\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
FILTERS = {
    "x": lambda speed: f"{speed:.2f}x" if speed else "-",
    "time": lambda time: "-" if time is None else f"{time:.1f}" if time >= 2 else f"{time:.2f}",
    "percent": "{:.0%}".format,
    "mean": results.mean,
    "card": lambda machine: machine.partition(",")[0],
    "workload": lambda name: re.sub(r"(?<=\d), (?=\d)", ",", re.sub(r"^\d+: | channels-last", "", name)),
}


def main() -> None:
    found = results.load(ROOT / "benchmarks/results")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= FILTERS
    templates.globals |= {name: value for name, value in vars(results).items() if name.isupper()} | found

    def render(name: str) -> str:
        return re.sub(r"\n{3,}", "\n\n", templates.get_template(name).render()).strip() + "\n"

    readme, page = ROOT / "README.md", ROOT / "docs/benchmarks.md"
    texts = {
        readme: MEASURED.sub(lambda part: part[1] + render(part[2]) + part[3], readme.read_text("utf-8")),
        page: render("benchmarks.md.j2"),
    }
    if any(each.over_eager for each in found["field"]):
        chart.draw(found["field"], ROOT / "docs/speed.svg")
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    print("Wrote README.md, docs/benchmarks.md and docs/speed.svg.")
    for failure in found["failures"]:
        print(f"FAILED: {failure}")


if __name__ == "__main__":
    main()
