import cv2
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from covidnets.imaging.phantom import draw_phantom


def person(seed):
    """Phantoms share one build, so each is bent a little to make it somebody else."""
    bends = np.random.default_rng(seed).normal(0, 8, (5, 5, 2)).astype(np.float32)
    grid = np.dstack(np.meshgrid(*[np.arange(512, dtype=np.float32)] * 2))
    grid += cv2.resize(bends, (512, 512), interpolation=cv2.INTER_CUBIC)
    return cv2.remap(
        draw_phantom(seed), grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )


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
def parents(tmp_path_factory):
    """Stand-ins for the ImageNet weights, under torchvision's names."""
    from torchvision.models import densenet121, resnet50

    folder = tmp_path_factory.mktemp("parents")
    for build in (resnet50, densenet121):
        save_file(build().state_dict(), folder / f"{build.__name__}.tv_in1k.safetensors")
    return folder
