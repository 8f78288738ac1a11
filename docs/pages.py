"""Run the Python blocks of a page, and write what they print and draw into it.

    python docs/pages.py docs/guide/fairness.md README.md

What a block prints goes into a ``text`` block directly below it. Its last figure goes into the
image that stands directly below that, if the image's file is in a ``figures`` folder.
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import sklearn

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"(?P<image>\n!\[[^\n]*\]\((?P<path>[\w./]*figures/[\w.]+)\)\n)?",
    re.MULTILINE | re.DOTALL,
)


def pages():
    """The pages that hold Python blocks."""
    found = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/guide/*.md")]
    return sorted(page for page in found if BLOCK.search(page.read_text(encoding="utf-8")))


def run(page, draw=False):
    """The page's text with fresh output. With ``draw``, its figures are saved too."""
    names = {"__name__": "page"}

    def run_block(block):
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            exec(compile(block["code"], str(page), "exec"), names)
        if block["path"]:
            if not plt.get_fignums():
                raise ValueError(f"The block above {block['path']} draws nothing.")
            if draw:
                plt.savefig(page.parent / block["path"], dpi=90, bbox_inches="tight")
        plt.close("all")
        printed = "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())
        below = f"\n```text\n{printed}```\n" if printed else ""
        return f"```python\n{block['code']}```\n{below}{block['image'] or ''}"

    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty), sklearn.config_context():
        return BLOCK.sub(run_block, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", type=Path, help="by default, all of them")
    for page in parser.parse_args().pages or pages():
        page.write_text(run(page.resolve(), draw=True), encoding="utf-8")
