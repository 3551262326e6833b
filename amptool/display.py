"""Shows a rich renderable as plain text, and in a notebook."""

import html
import io

from rich.console import Console, RenderableType

WIDTH = 120


def as_text(renderable: RenderableType) -> str:
    file = io.StringIO()
    Console(file=file, width=WIDTH, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def as_html(renderable: RenderableType) -> str:
    return f"<pre>{html.escape(as_text(renderable))}</pre>"
