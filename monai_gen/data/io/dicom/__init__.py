"""Reading and writing DICOM, with pydicom and highdicom."""
