"""Values of the DICOM elements that pydicom has found, however their writer spelt them.

A pydicom Dataset validates and wraps each value, which takes longer than windowing the slice.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.valuerep import TEXT_VR_DELIMS

from covidnets.errors import BadInputError

Element = RawDataElement | DataElement

# Nothing that we look at is this long, and pydicom would take seconds to convert a longer value.
MAX_VALUE_BYTES = 1 << 17
_MAX_TEXT_BYTES = 512
_BINARY = {"US": "u2", "US or SS": "u2", "SS": "i2", "UL": "u4", "SL": "i4", "FL": "f4", "FD": "f8"}


class Attributes(dict[int, Element]):
    """Elements by tag. A missing element and an empty one look the same."""

    def add(self, elements: Iterable[Element]) -> "Attributes":
        for element in elements:
            # A value that the end of the file cut short would name another patient or place.
            if isinstance(element, DataElement) or (
                element.length and (element.value is None or len(element.value) == element.length)
            ):
                self[int(element.tag)] = element
        return self

    def text(self, keyword: str) -> str:
        """One value, or several with backslashes between them."""
        value = self._bytes(keyword)
        return _decoded(value, self._bytes("SpecificCharacterSet")) if value else ""

    def numbers(self, keyword: str, count: int, required: bool = False) -> tuple[float, ...]:
        """Nothing if the attribute is absent, or is invalid and not `required` to be valid."""
        element = self.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement):
            return ()
        vr = dictionary_VR(element.tag) if element.VR in (None, "UN") else element.VR
        numbers = _parsed(self._bytes(keyword), vr, element.is_little_endian, count)
        if numbers is None and required:
            raise BadInputError(f"the DICOM attribute {keyword} is invalid")
        return numbers or ()

    def integer(self, keyword: str) -> int | None:
        numbers = self.numbers(keyword, 1)
        return int(numbers[0]) if numbers else None

    def item(self, keyword: str) -> "Attributes":
        """The first item of a sequence."""
        element = self.get(keyword_dict[keyword])
        if isinstance(element, RawDataElement):
            if element.value is None or element.length > MAX_VALUE_BYTES:
                raise BadInputError(f"the DICOM attribute {keyword} is invalid")
            element = convert_raw_data_element(element)
        has_item = element is not None and element.VR == "SQ" and element.value
        return Attributes().add(element.value[0].values() if element and has_item else ())

    def _bytes(self, keyword: str) -> bytes:
        element = self.get(keyword_dict[keyword])
        return (
            (element.value or b"")[:_MAX_TEXT_BYTES] if isinstance(element, RawDataElement) else b""
        )


# The slices of a series share most values: the caches save time, and keep one copy of each.
@lru_cache(256)
def _decoded(value: bytes, character_set: bytes) -> str:
    names = character_set.decode("ascii", "replace").strip("\0 ").split("\\")
    return decode_bytes(value, convert_encodings(names), TEXT_VR_DELIMS).strip("\0 ")


@lru_cache(256)
def _parsed(value: bytes, vr: str, is_little: bool, count: int) -> tuple[float, ...] | None:
    with suppress(ValueError):
        if vr in _BINARY:
            numbers = np.frombuffer(value, "><"[is_little] + _BINARY[vr]).tolist()
        else:
            words = re.findall(rb"[^\\/;\s\0]+", value.upper().replace(b"D", b"E"))
            # A comma is a decimal point, unless the values would then be too few.
            words = words if len(words) >= count else re.findall(rb"[^,]+", b",".join(words))
            numbers = [float(word.replace(b",", b".")) for word in words]
        if not numbers or (len(numbers) >= count and all(map(math.isfinite, numbers))):
            return tuple(numbers[:count])
    return None
