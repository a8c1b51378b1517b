# Tiny mammograms, whose label sheet names breasts and is joined to the files by their DICOM headers.
sites: [hospital]
images: {size: [24, 16]}
evaluation: {level: breast, subgroups: [age, vendor]}
