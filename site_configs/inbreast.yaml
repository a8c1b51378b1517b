# The layout of INbreast. Every patient id in the sheet is the word `removed`, but the files' names hold one:
# <number>_<patient>_MG_R_CC_ANON.dcm. The sheet has no column `patient`, so that part is read from the name.
images: AllDICOMs/
labels: INbreast.csv
columns:
  image: <File Name>_<patient>_*.dcm
  patient: patient
  label: Bi-Rads
classes:                 # grades say what a radiologist suspected, not what a biopsy found
  not_suspicious: [1, 2]
  suspicious: [4a, 4b, 4c, 5, 6]
ignore: [3]
