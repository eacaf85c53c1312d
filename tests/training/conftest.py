import numpy as np
import pytest
from PIL import Image

from tests.training.people import person


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Laid out as the paper's data set downloads, with its traps. Each person has two slices."""
    root = tmp_path_factory.mktemp("download")
    seeds = {
        "Covid": range(101, 200, 2),
        "Healthy": range(100, 200, 2),
        "Others": range(201, 300, 2),
    }
    rows = ["folder,label,person,site,split,fold"]
    for label, drawn in seeds.items():
        for index, (side, fold) in enumerate(
            [("train", 0), ("train", 1), ("train", 2), ("test", "")]
        ):
            name = f"{label}/Patient" + f" ({index + 1})" * bool(index)
            folder = root / "New_Data_CoV2" / name
            folder.mkdir(parents=True)
            grey = person(drawn[index])
            for number, pixels in enumerate((grey, np.roll(grey, 3, 1))):
                Image.fromarray(pixels).convert("RGBA").save(
                    folder / f"Anota‡Æo {number}.png", compress_level=1
                )
            rows.append(f"{name},{label},{name},{'AB'[index % 2]},{side},{fold}")
    (folder / "shortcut.lnk").write_bytes(b"L\0\0\0")
    (root / "split.csv").write_text("\n".join(rows) + "\n")
    return root


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A slice table of two clinics. Four people of each class validate, beside one in `data`."""
    root = tmp_path_factory.mktemp("clinics")
    rows = ["path,source,person,label,split,fold,position_mm,shows_disease,opacity_percent"]
    people = [(label, "train,0") for label in ("covid", "healthy", "other") for _ in range(4)]
    labels = ("covid", "healthy", "other", "not-covid")
    people += [(label, side) for side in ("train,1", "test,") for label in labels]
    for index, (label, side) in enumerate(people):
        source = "south" if label == "not-covid" else "north"
        (root / str(index)).mkdir()
        grey = person(300 + 2 * index + (label in ("covid", "other")))[::2, ::2]
        marks = {"covid": ("yes,30", "no,"), "other": ("yes,", ",")}.get(label, (",", ","))
        for number, mark in enumerate(marks):
            Image.fromarray(np.roll(grey, number, 1)).save(root / f"{index}/{number}.png")
            position = 10 * number if source == "south" else ""
            rows.append(f"{index}/{number}.png,{source},p{index},{label},{side},{position},{mark}")
    (root / "slices.csv").write_text("\n".join(rows) + "\n")
    return root / "slices.csv"
