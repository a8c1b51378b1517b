# The layout of VinDr-Mammo. It has no patient column, so the examination stands in for the patient.
images: images/
labels: breast-level_annotations.csv
columns:
  image: <study_id>/<image_id>.dicom
  patient: study_id
  label: breast_birads
  split: split           # training or test; the validation patients are taken from the training ones
classes:                 # `4` also matches `BI-RADS 4`
  not_suspicious: [1, 2]
  suspicious: [4, 5]
ignore: [3]
