"""What is known of one exam. It outlasts the scans, so that late images join the earlier ones."""

import io
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidnets.app.listener.spool import image_of
from covidnets.client.results import SliceResult
from covidnets.errors import BadInputError
from covidnets.files import write_atomically
from covidnets.protocol import ModelInfo, SliceRecord
from covidnets.reports.report import pictures_in
from covidnets.scans.header import Header
from covidnets.scans.sources import Source

Pictures = dict[str, tuple[bytes, tuple[int, int]]]


class Answer(msgspec.Struct):
    """A slice's result, without its pixels."""

    name: str
    header: Header
    frame: int | None
    record: SliceRecord
    # As .npy files.
    activation_maps: bytes | None
    opacity_map: bytes | None


class History(msgspec.Struct):
    format_version: Literal[1] = 1
    # The model that answered last, and the latest answer for each image.
    model: ModelInfo | None = None
    answers: dict[str, Answer] = {}
    # Whether the results folder lags behind the answers.
    changed: bool = False
    # By exam id: files that wait for `pacs`, and the last report that may have reached it.
    pacs: str = ""
    outgoing: dict[str, list[bytes]] = {}
    offered: dict[str, bytes] = {}

    @classmethod
    def load(cls, path: Path) -> "History":
        return msgspec.msgpack.decode(path.read_bytes(), type=cls) if path.exists() else cls()

    def save(self, path: Path) -> None:
        write_atomically(path, msgspec.msgpack.encode(self))

    def lacks(self, source: Source) -> bool:
        answer = self.answers.get(image_of(source.path))
        return not (answer and answer.name == Path(source.path).name and self._is_current(answer))

    def note(self, results: Iterable[SliceResult], model: ModelInfo | None) -> None:
        self.model = model or self.model
        for result in results:
            source, image = result.source, image_of(result.path)
            maps = map(_packed, (result.activation_maps, result.opacity_map))
            answer = Answer(
                Path(source.path).name, source.header, source.frame, result.record, *maps
            )
            old = self.answers.get(image)
            # A damaged copy does not undo what a sound one showed.
            if old and self._is_current(old) and old.record.status != "error" == result.status:
                old.name = answer.name
                continue
            self.changed |= not old or (old.header, old.record) != (answer.header, answer.record)
            self.answers[image] = answer

    def spans_models(self) -> bool:
        return not all(map(self._is_current, self.answers.values()))

    def results(
        self, folder: Path, spooled: Iterable[Source], reports: Iterable[Path]
    ) -> list[SliceResult]:
        """The current model's answers. Deleted scans get their pictures from earlier reports."""
        sources = {image_of(source.path): source for source in spooled}
        # Read now, since the corrected reports take their place.
        pages = [report.read_text("utf-8") for report in reports if report.exists()]
        pictures = cache(partial(_pictures_by_image, pages))

        def remembered(image: str, answer: Answer) -> Source:
            path, read = str(folder / answer.name), partial(_picture, pictures, image)
            volume = path.rpartition("#")[0] or path if answer.frame else None
            return Source(path, str(folder), read, volume, answer.frame, header=answer.header)

        return [
            SliceResult(
                sources.get(image) or remembered(image, answer),
                answer.record,
                activation_maps=_unpacked(answer.activation_maps),
                opacity_map=_unpacked(answer.opacity_map),
            )
            for image, answer in self.answers.items()
            if self._is_current(answer)
        ]

    def _is_current(self, answer: Answer) -> bool:
        """What the client refused by itself holds under any model."""
        return answer.record.model in ("", self.model and self.model.id)


def _pictures_by_image(pages: list[str]) -> Pictures:
    return {image_of(path): each for page in pages for path, each in pictures_in(page).items()}


def _picture(pictures: Callable[[], Pictures], image: str) -> bytes:
    if image not in pictures():
        raise BadInputError("the scan has been deleted")
    jpeg, size = pictures()[image]
    buffer = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize(size).save(buffer, "BMP")
    return buffer.getvalue()


def _packed(values: NDArray[np.float32] | None) -> bytes | None:
    if values is None:
        return None
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def _unpacked(content: bytes | None) -> NDArray[np.float32] | None:
    return None if content is None else np.load(io.BytesIO(content))
