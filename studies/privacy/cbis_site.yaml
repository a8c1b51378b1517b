# The CBIS-DDSM patches as one hospital's site file.
images: ../../data/cbis_ddsm/images.zip
labels: ../../data/cbis_ddsm/labels.csv
columns: {image: image, patient: patient_id, label: label, split: split}
