"""Brings the README, the files beside it and the examples into the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parent.parent
_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, place in _PAGES.items():
        files.append(File.generated(config, place, content=(_ROOT / name).read_text("utf-8")))
    for path in filter(Path.is_file, (_ROOT / "examples").iterdir()):
        language = "python" if path.suffix == ".py" else "bash"
        page = f"# {path.name}\n\n```{language}\n{path.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{path.name}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The links are written for the repository, in which `docs` is one level down."""
    markdown = re.sub(r"\(\.\./(examples/[\w.]+)\)", r"(\1.md)", markdown)
    return re.sub(r'(\]\(|src=")(docs/|\.\./(?=[A-Z]))', r"\1", markdown)
