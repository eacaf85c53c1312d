"""Which DICOM files and frames are not CT slices in Hounsfield units."""

import re

from pydicom import uid

from covidnets.errors import SkippedError
from covidnets.scans.dicom_attributes import Attributes
from covidnets.scans.frames import SCREEN_CAPTURE
from covidnets.scans.guard import damaged

_CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_MODALITIES = {
    "CR": "a radiograph",
    "DX": "a radiograph",
    "MG": "a mammogram",
    "MR": "an MR image",
    "NM": "a nuclear medicine image",
    "PT": "a PET image",
    "US": "an ultrasound image",
    "SR": "a dose report or other structured report",
    "SEG": "a segmentation",
}
_TYPES = ("ImageType", "FrameType", "VolumeBasedCalculationTechnique")
_MAP = "a multi-energy map that is not in Hounsfield units"
_NOT_SLICES = {
    r"LOCALIZER|SCOUT|TOPOGRAM|SURVIEW": "a localizer, not an axial slice",
    r"SCREEN ?SAVE|DOSE[ _]?(INFO|REPORT)|\bPROT\b|_PROT\b": SCREEN_CAPTURE,
    r"(?<![A-Z])(MIP|MINIP|MAX_IP|MIN_IP|VRT|PROJECTION)|_RENDER|\b(MAXIMUM|MINIMUM)\b": (
        "a projection, not a slice"
    ),
    r"\bMAT_|EFF_ATOMIC_NUM|ELECTRON_DENSITY|STD_DEVIATION|(?<![A-Z])(Z_?EFF|IODINE|GSI MD)": _MAP,
}
_OTHER_UNITS = r"MG/?(ML|CM|CC)|UG/|EFF|^(EDW?|PCT|%|HU_MOD)$"
KEYWORDS = (*_TYPES, "RescaleType", "PhotometricInterpretation", "SamplesPerPixel")


def require_ct(modality: str, sop_class: str) -> None:
    if sop_class == uid.MediaStorageDirectoryStorage:
        raise SkippedError("a DICOMDIR index, not an image")
    if not modality and not sop_class:
        raise damaged("DICOM file")
    if modality in _MODALITIES:
        raise SkippedError(f"{_MODALITIES[modality]}, not a CT slice")
    # Converters that know no modality write "other".
    if modality != "CT" and (modality not in ("", "OT") or sop_class not in _CT_CLASSES):
        raise SkippedError("a DICOM file of another modality than CT")
    name = "" if sop_class in _CT_CLASSES else uid.UID(sop_class).name
    if name.endswith("Storage") and "Image" not in name:
        raise SkippedError("a DICOM report or raw data, not an image")


def require_slice(attributes: Attributes) -> None:
    types = "\\".join(map(attributes.text, _TYPES)).upper()
    for pattern, reason in _NOT_SLICES.items():
        if re.search(pattern, types):
            raise SkippedError(reason)
    mapped_unit = attributes.item("MeasurementUnitsCodeSequence").text("CodeValue")
    units = attributes.text("RescaleType").upper()
    # Of a file's several mappings, one to other units may stand beside true Hounsfield units.
    is_mapped = units != "HU" and mapped_unit not in ("", "1", "[hnsf'U]")
    if is_mapped or re.search(_OTHER_UNITS, units):
        raise SkippedError(_MAP)
    has_palette = "PALETTE" in attributes.text("PhotometricInterpretation")
    if has_palette or (attributes.integer("SamplesPerPixel") or 1) > 1:
        raise SkippedError("a colour image, such as a rendering or a dose report")
