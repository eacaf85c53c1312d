"""Values that conform to DICOM, from a source whose own may not."""

import hashlib
import re
import uuid
from datetime import date

from pydicom.datadict import dictionary_VR
from pydicom.uid import RE_VALID_UID

_SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}
_DATE = re.compile(r"([12]\d{3})[-./]?(\d\d)[-./]?(\d\d)", re.ASCII)
_TIME = re.compile(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", re.ASCII)
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff]")
_LONGEST = {"SH": 16, "LO": 64}


def derived_uid(*parts: object) -> str:
    """The same parts always give the same UID, and do not show in it."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ascii(parts)).int}"


def is_uid(text: str) -> bool:
    return len(text) <= 64 and bool(re.fullmatch(RE_VALID_UID, text))


def conforming(keyword: str, text: str) -> str:
    """A patient's or study's attribute: respelt where its meaning is clear, or else empty."""
    text = _FORBIDDEN.sub(" ", text).strip(" ")
    match kind := dictionary_VR(keyword):
        case "CS":
            return _SEXES.get(text.upper(), "")
        case "DA":
            return _date(text)
        case "TM":
            return _time(text)
        case "PN":
            groups = ("^".join(group.split("^")[:5])[:64] for group in text.split("=")[:3])
            return "=".join(groups)
    if len(text) <= _LONGEST[kind]:
        return text
    # Merely cut short, an identifier could become somebody else's.
    return f"{text[: _LONGEST[kind] - 9]}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _date(text: str) -> str:
    if not (found := _DATE.fullmatch(text)):
        return ""
    try:
        return f"{date(*map(int, found.groups())):%Y%m%d}"
    except ValueError:
        return ""


def _time(text: str) -> str:
    digits = ("0" * (text[1:2] == ":") + text).replace(":", "")[:13]
    return digits if _TIME.fullmatch(digits) else ""
