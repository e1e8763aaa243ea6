"""Self-contained HTML pages. A page is built as a tree, so names from users' files can only be text."""

from collections.abc import Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring


def tag(name: str, classes: str = "", /, *children: Element | str, **attributes: object) -> Element:
    element = Element(name, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    if classes:
        element.set("class", classes)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def table(columns: Sequence[str], rows: Sequence[Sequence[Element | str]]) -> Element:
    head = tag("tr", "", *(tag("th", "", column) for column in columns))
    return tag("table", "", head, *(tag("tr", "", *(tag("td", "", cell) for cell in row)) for row in rows))


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def document(title: str, style: str, *parts: Element) -> str:
    head = tag(
        "head",
        "",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", "", title),
        tag("style", "", asset("markup.css"), asset(style)),
    )
    page = tag("html", "", head, tag("body", "", tag("h1", "", title), *parts), lang="en")
    # ASCII is right whatever the encoding of standard output.
    return f"<!doctype html>\n{tostring(page, 'us-ascii', 'html').decode()}"
