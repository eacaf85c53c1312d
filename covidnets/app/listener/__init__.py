"""A DICOM node: scans come in by C-STORE, and results go back to a PACS."""
