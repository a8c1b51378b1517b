"""NIfTI files and DICOM series: read, brought to the study's grid, and cut into patches."""
