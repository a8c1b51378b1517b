# The layout of the RSNA screening mammography set: a folder for each patient, and 0 or 1 for cancer.
images: train_images/
labels: train.csv
columns:
  image: <patient_id>/<image_id>.dcm
  patient: patient_id
  label: cancer
classes:
  benign: [0]
  malignant: [1]
