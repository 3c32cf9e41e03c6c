"""Rebuilds every generated table, number and plot of the project's Markdown pages from the records here."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from cilbench.errors import InputError
from cilbench.reporting.generated_pages import GeneratedPage, PageGenerator

RECORD_DIRECTORY = Path(__file__).resolve().parent
ROOT = RECORD_DIRECTORY.parent.parent


def generate_pages(paths: Sequence[Path] = ()) -> list[GeneratedPage]:
    """Return the pages at `paths` as the records give them. The default is all of the project's pages."""
    paths = paths or [ROOT / "README.md", RECORD_DIRECTORY / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    return list(map(PageGenerator(RECORD_DIRECTORY).generate_page, paths))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, and return its exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, metavar="PAGE", help="only these Markdown files")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit with 1 if a file is outdated"
    )
    options = parser.parse_args(arguments)
    try:
        pages = generate_pages(options.pages)
        outdated_paths = [path for page in pages for path in page.find_outdated_paths()]
        for page in () if options.check else pages:
            page.write()
    except (InputError, OSError) as error:
        parser.exit(2, f"{error}\n")
    for path in outdated_paths:
        print(f"{'Outdated' if options.check else 'Updated'}: {path}")
    return int(options.check and bool(outdated_paths))


if __name__ == "__main__":
    sys.exit(main())
