"""Results as tables, pages and DICOM objects."""
