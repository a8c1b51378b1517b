images: ../../data/hippocampus/images.zip
labels: ../../data/hippocampus/labels.csv
columns: {mask: mask}
classes: [background, anterior, posterior]
