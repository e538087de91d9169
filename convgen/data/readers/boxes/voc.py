"""Pascal VOC: an XML file for each image."""

import codecs
import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from convgen.data.names import tidy
from convgen.data.readers.boxes.annotations import Collector, Line
from convgen.data.readers.tabular.formats import Encoding, opened
from convgen.layers.boxes import DIFFICULT

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")


def parse(file: str, found: Collector) -> None:
    root, lines = _tree(file)

    def text(parent: Element, tag: str) -> str:
        return tidy(parent.findtext(tag) or "")

    def number(parent: Element, tag: str) -> float:
        if (element := parent.find(tag)) is None:
            raise lines[parent].error(f"has no <{tag}> in its <{parent.tag}>")
        return lines[element].numeral(text(parent, tag), f"<{tag}>")

    if root.tag != "annotation":
        raise lines[root].error(f"starts with <{root.tag}>, but a VOC file starts with <annotation>")
    size = root.find("size")
    if size is not None and text(size, "width") and text(size, "height"):
        image = found.add_image(number(size, "width"), number(size, "height"), lines[size].number)
    else:
        image = found.add_image()
    for thing in root.iter("object"):
        box, name = thing.find("bndbox"), text(thing, "name")
        if box is None or not name:
            raise lines[thing].error(f"has an <object> with no <{'bndbox' if name else 'name'}>")
        is_difficult = text(thing, "difficult").lower() in ("1", "1.0", "true", "yes")
        edges = [number(box, tag) for tag in _EDGES]
        degrees = sum(number(each, "value") for each in thing.iterfind("attributes/attribute[name='rotation']"))
        found.add_box(image, found.label(name), edges, lines[box], DIFFICULT * is_difficult, degrees)


def _declared_encoding(file: str) -> Encoding | None:
    """Unless it is a form of Unicode, which is detected: editors change the encoding, and leave the declaration."""
    with suppress(OSError, LookupError), Path(file).open("rb") as content:
        if (found := _DECLARATION.match(content.read(100))) and not found[1].lower().startswith(b"utf"):
            return Encoding(codecs.lookup(found[1].decode()).name)
    return None


def _tree(file: str) -> tuple[Element, dict[Element, Line]]:
    """ElementTree's own parser keeps no line numbers."""
    builder, parser, lines = TreeBuilder(), expat.ParserCreate(), {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        lines[builder.start(tag, attributes)] = Line(file, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, builder.end, builder.data
    with opened(Path(file), _declared_encoding(file)) as text:
        try:
            parser.Parse(text.read(), True)
        except expat.ExpatError as error:
            raise Line(file, error.lineno).error(f"is not valid XML: {expat.ErrorString(error.code)}") from None
        finally:
            parser.StartElementHandler = None  # or the cycle would keep each tree until the next collection
    return builder.close(), lines
