"""User text in SVG and HTML."""

import re

# Characters that XML 1.0 or HTML forbids. Tab, line feed and carriage return are allowed.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Replace each character that XML or HTML forbids by its Python escape sequence."""
    return _FORBIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)
