import gzip

import nibabel
import numpy as np
import pytest

from covidnets.errors import BadInputError, SkippedError
from covidnets.scans.reading import read_slice
from covidnets.scans.slices import lung_window
from tests.samples import nifti_image, small_chest

HU = small_chest()
GREY = lung_window(HU)
AFFINE = np.diag([-0.7, -0.7, 2, 1])


@pytest.mark.parametrize("version", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("axes", ["LPS", "RAS", "IAL"])
def test_one_slice(version, pack, axes):
    data = pack(nifti_image([HU], axes=axes, version=version).to_bytes())
    np.testing.assert_array_equal(read_slice(data).grey, GREY)


@pytest.mark.parametrize("values", [HU.astype(np.float64), GREY], ids=["float", "windowed"])
def test_two_dimensions(values):
    data = nibabel.Nifti1Image(values.T, AFFINE).to_bytes()
    np.testing.assert_array_equal(read_slice(data).grey, GREY)


def test_big_endian_scaled_values_with_a_quaternion_in_metres():
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_dtype(np.uint16)
    header.set_xyzt_units("meter")
    image = nibabel.Nifti1Image(((HU.T + 1024) * 2).astype(np.uint16)[..., None], None, header)
    image.set_qform(nibabel.affines.from_matvec(AFFINE[:3, :3] / 1000, [0, 0, 0.25]), "scanner")
    image.header.set_slope_inter(0.5, -1024)
    result = read_slice(image.to_bytes())
    np.testing.assert_array_equal(result.grey, GREY)
    assert result.position == pytest.approx(250)


@pytest.mark.parametrize(
    ("values", "affine", "refusal", "reason"),
    [
        (HU.T, None, BadInputError, "orientation"),
        (np.dstack([HU, HU]), AFFINE, BadInputError, "split it first"),
        (HU[:, None, :], AFFINE, SkippedError, "coronal"),
        (HU.T + 1500, AFFINE, BadInputError, r"air seems to lie at \d{3} "),
        ((HU > 0).astype(np.uint8), AFFINE, SkippedError, "neither Hounsfield"),
        (np.zeros((8, 8, 1, 3), np.int16), AFFINE, SkippedError, "time series"),
        (HU.astype(np.complex64), AFFINE, SkippedError, "complex"),
    ],
)
def test_refusals(values, affine, refusal, reason):
    with pytest.raises(refusal, match=reason):
        read_slice(nibabel.Nifti1Image(values, affine).to_bytes())
