# run.py adds the sites and the images' size, and nothing else.
classes: [benign, malignant]
evaluation: {folds: 5}
