images: ../../data/breast_ultrasound/images.zip
labels: ../../data/breast_ultrasound/labels.csv
columns: {mask: mask}
classes: [background, lesion]
skip_unusable: true      # four pairs of identical images lie under two patients
