"""Adds files from outside docs/ to the site, so that a link works there and in the repository."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
TOP_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
LANGUAGES = {".py": "python", ".sh": "sh"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Adds the top-level pages, the notebooks as downloads, and a page for each example."""
    for path in [*(ROOT / name for name in TOP_PAGES), *ROOT.glob("notebooks/*.ipynb")]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    for path in ROOT.glob("examples/**/*"):
        if language := LANGUAGES.get(path.suffix):
            name = path.relative_to(ROOT).as_posix()
            page = f"# {name}\n\n````{language}\n{path.read_text()}````\n"
            files.append(File.generated(config, f"{name}.md", content=page))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Points each link that enters or leaves docs/ at the file's place in the site."""
    folder = posixpath.dirname(page.file.src_uri)
    source_folder = "" if page.file.src_uri in TOP_PAGES else f"docs/{folder}"

    def in_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(source_folder, link[0]))
        if not (ROOT / target).is_file():
            return link[0]  # It is either code, or a broken link that MkDocs will report.
        suffix = ".md" if Path(target).suffix in LANGUAGES else ""
        return posixpath.relpath(target.removeprefix("docs/") + suffix, folder or ".")

    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", in_site, markdown)
