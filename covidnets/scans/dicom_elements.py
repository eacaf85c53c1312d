"""Values of DICOM elements, taken straight from the bytes that pydicom has found.

A pydicom Dataset validates and wraps each value, which takes longer than windowing the slice.
"""

from collections.abc import Iterable

import numpy as np
from pydicom.datadict import keyword_dict
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element

from covidnets.errors import BadInputError
from covidnets.scans.slices import Vector

Element = RawDataElement | DataElement


class Elements(dict[int, Element]):
    """Elements by tag. A missing element and an empty one look the same."""

    @classmethod
    def of(cls, elements: Iterable[Element]) -> "Elements":
        return cls((int(element.tag), element) for element in elements)

    def raw(self, keyword: str) -> RawDataElement | None:
        element = self.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement) or not element.length:
            return None
        if element.value is None:  # It was too long to load.
            raise _invalid(keyword)
        return element

    def text(self, keyword: str) -> str:
        """A code or UID, or several with backslashes between them."""
        element = self.raw(keyword)
        return (element.value or b"").decode("latin-1").strip("\0 ") if element else ""

    def word(self, keyword: str, signed: bool = False) -> int | None:
        element = self.raw(keyword)
        if element is None:
            return None
        value = (element.value or b"")[:2]
        return int.from_bytes(value, "little" if element.is_little_endian else "big", signed=signed)

    def numbers(self, keyword: str, count: int) -> Vector | None:
        if not (text := self.text(keyword)):
            return None
        try:
            numbers = np.array([float(number) for number in text.split("\\")])
        except ValueError:
            raise _invalid(keyword) from None
        if len(numbers) != count or not np.isfinite(numbers).all():
            raise _invalid(keyword)
        return numbers

    def item(self, keyword: str) -> "Elements":
        """The first item of a sequence."""
        element = self.get(keyword_dict[keyword])
        if isinstance(element, RawDataElement):
            element = convert_raw_data_element(element) if self.raw(keyword) else None
        return Elements.of(element.value[0].values() if element and element.value else ())


def _invalid(keyword: str) -> BadInputError:
    return BadInputError(f"the DICOM attribute {keyword} is invalid")
