# One hospital's data. Copy this file, change the first three keys, and run `silonorm check` on it.
# It never leaves the hospital. Paths start from this file's folder. docs/reference/site-file.md lists every key.

images: images/          # a folder, with any subfolders, or a zip: DICOM, PNG, JPEG or TIFF
labels: labels.xlsx      # CSV, TSV or xlsx, or a list of them
columns:
  image: File name       # or a pattern over columns, such as <Patient ID>/<View>.dcm
  # exam: Accession No.  # these two in place of `image`, for DICOM files and a row for each breast
  # side: Side
  patient: Patient ID    # a patient's images always stay in one split
  label: Outcome
  # split: Split         # train, validation or test; without it, patients are split by class

# Which labels make each of the study's classes. Leave this out if the sheet holds the class names.
# The mapping is a clinical decision: agree on it with the other hospitals. BI-RADS grades are no
# outcome: name classes made of them for what they are, as vindr.yaml does.
classes:
  benign: [normal at follow-up, benign biopsy]
  malignant: [DCIS, invasive]
ignore: [no follow-up]   # rows with these labels are not used

# encoding: cp1250                       # of a CSV that is not UTF-8
# blank: {side: both}                    # what an empty cell means
# shares: {validation: 0.1, test: 0.2}   # of patients
# skip_unusable: true                    # leave out missing or unreadable images, and go on
# cache: /scratch/silonorm               # holds patients' images; by default ~/.cache/silonorm
# output: results/                       # this site's state, model and logs
# device: cuda:1
# memory_mb: 4000                        # for a training step; fedadp picks its batch size by it
# policy:                                # refuse a study that asks for more
#   methods: [bn_scaffold, silobn]
#   subgroups: [age, density, side]      # without it, a study may ask only for age, density and vendor
#   privacy: {unit: patient, max_epsilon: 8}
